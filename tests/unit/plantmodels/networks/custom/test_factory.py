"""Which code a name imports, and which version of it a saved model runs."""

import json
import sys

import pytest
import torch

from plantmodels import create_model
from plantmodels.common.errors import PlantlabError
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.custom import factory
from plantmodels.networks.custom.names import allow_network
from plantmodels.networks.registry import get_config_class
from tasks.runs.spec import RunSpec
from tests.support.custom_networks import NETWORK_NAME, change_architecture, write_source_files
from tests.support.training import (
    InterruptAfterEpoch,
    create_run_config,
    create_trainer,
    flatten_weights,
)


@pytest.fixture
def model(root):
    """An untrained model, which is saved in `root / "model"`."""
    model = create_trainer(network=NETWORK_NAME).model
    model.save(root / "model")
    return model


def edit_metadata(directory, **values):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def install_entry_point(directory, monkeypatch, name):
    files = {
        "my_lab-1.0.dist-info/METADATA": "Name: my-lab\nVersion: 1.0",
        "my_lab-1.0.dist-info/entry_points.txt": f"[plantlab.networks]\n{name} = {NETWORK_NAME}",
    }
    write_source_files(directory, files)
    monkeypatch.syspath_prepend(directory)


def test_stored_name_is_imported_only_once_it_is_allowed(model, root):
    marker_path = root / "imported"
    source = f"from my_lab.networks import *\nopen({str(marker_path)!r}, 'w').close()"
    write_source_files(root, {"other.py": source})
    edit_metadata(root / "model", network="other:create_network")

    with pytest.raises(PlantlabError, match=r"add `other:create_network: {}` under `networks`"):
        TrainedModel.load(root / "model")
    assert not marker_path.exists()

    allow_network("other:create_network")
    TrainedModel.load(root / "model")
    assert marker_path.exists()


@pytest.mark.parametrize("source_name", ["hf-hub:timm/resnet18.a1_in1k", "local-dir:/tmp/model"])
@pytest.mark.parametrize("key", ["network", "backbone", "transformer"])
def test_stored_timm_name_cannot_select_a_repository_or_directory(model, root, source_name, key):
    if key == "network":
        edit_metadata(root / "model", network=source_name, settings={})
    else:
        edit_metadata(root / "model", network="ea-hfa", settings={key: source_name})

    with pytest.raises(PlantlabError, match="There is no network called"):
        TrainedModel.load(root / "model")


def test_stored_setting_that_the_factory_lacks_is_refused(model, root):
    edit_metadata(root / "model", settings=model.network_settings | {"widht": 8})

    with pytest.raises(PlantlabError, match="no setting 'widht'; did you mean 'width'"):
        TrainedModel.load(root / "model")


@pytest.mark.parametrize("name", ["leaf-net", NETWORK_NAME])
def test_entry_point_needs_no_other_permission(root, monkeypatch, name):
    monkeypatch.setenv("PLANTLAB_NETWORKS", "")
    install_entry_point(root, monkeypatch, "leaf-net")

    assert create_model(name, 3, width=4)(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_entry_point_cannot_replace_a_timm_model(root, monkeypatch):
    install_entry_point(root, monkeypatch, "resnet18")

    with pytest.raises(PlantlabError, match="has a timm model's name"):
        create_model("resnet18", 3)


def test_model_of_a_missing_entry_point_names_it(model, root):
    edit_metadata(root / "model", network="leaf-net")

    with pytest.raises(PlantlabError, match="'leaf-net' is an entry point that is not installed"):
        TrainedModel.load(root / "model")


def test_factory_of_an_installed_package_may_take_keywords():
    allow_network("torchvision.models:shufflenet_v2_x0_5")

    network = create_model("torchvision.models:shufflenet_v2_x0_5", 3)

    assert network(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_import_leaves_no_module_path_or_bytecode(root):
    expected_paths = list(sys.path)

    create_model(NETWORK_NAME, 3)

    assert sys.path == expected_paths
    assert {"my_lab", "my_blocks"}.isdisjoint(sys.modules)
    assert list(root.rglob("__pycache__")) == []


def test_run_key_changes_with_imported_code_only(root):
    def compute_run_key():
        return RunSpec("study", create_run_config(NETWORK_NAME), "dataset").run_key

    original_key = compute_run_key()
    write_source_files(root, {"analysis.py": "print(1)"})
    assert compute_run_key() == original_key
    change_architecture(root)
    assert compute_run_key() != original_key


def test_checkpoint_of_other_code_is_refused(root):
    with pytest.raises(InterruptedError):
        create_trainer(network=NETWORK_NAME).fit(InterruptAfterEpoch(), root / "checkpoint")
    change_architecture(root)

    with pytest.raises(PlantlabError, match="code_hash="):
        create_trainer(network=NETWORK_NAME).fit(checkpoint_path=root / "checkpoint")


def test_saved_model_runs_its_own_snapshot_after_an_edit(model, root):
    factory.load_factory(NETWORK_NAME).source.save_snapshot(root / "state")
    change_architecture(root)
    factory._factories.clear()  # as in a new process

    edited_network = create_model(NETWORK_NAME, 4)
    loaded_network = TrainedModel.load(root / "model").network

    assert edited_network.model.features[0].kernel_size == (5, 5)
    assert torch.equal(flatten_weights(loaded_network), flatten_weights(model.network))


def test_saved_model_without_its_code_warns_and_reports_a_mismatch(model, root, caplog):
    change_architecture(root)
    factory._factories.clear()
    factory.logger.addHandler(caplog.handler)

    with pytest.raises(PlantlabError, match="weights do not fit the network's code"):
        TrainedModel.load(root / "model")

    factory.logger.removeHandler(caplog.handler)
    assert model.network_settings["code_hash"] in caplog.text


@pytest.mark.parametrize(
    ("source", "expected_pattern"),
    [
        ("x = 1\nimport absent_library", r"absent_library.*mine.py:2: `import absent_library`"),
        ("def create(:", r"SyntaxError.*mine.py, line 1"),
        ("def other(): pass", "has no attribute 'create'"),
        ("create = 3", "must be a function or a class"),
        ("def create(width): pass", "with the parameter `num_classes`"),
        ("def create(num_classes, seed=1): pass", "'seed' of 'mine:create'.*rename it"),
    ],
)
def test_unusable_factory_is_refused(define_network, source, expected_pattern):
    with pytest.raises(PlantlabError, match=expected_pattern):
        get_config_class(define_network(source))


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("absent:create", "no module 'absent'"), ("models/mine.py:create", "without a directory")],
)
def test_name_without_a_module_is_refused(name, expected_text):
    allow_network(name)

    with pytest.raises(PlantlabError, match=expected_text):
        get_config_class(name)
