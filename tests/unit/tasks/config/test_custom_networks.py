"""A custom network's settings, and which settings allow its import."""

import os
import pickle
import shutil
from unittest.mock import patch

import cloudpickle
import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.custom import factory
from plantmodels.networks.registry import get_config_class
from tasks.config.custom_networks import record_trained_network
from tasks.config.loader import (
    allow_configured_networks,
    create_warm_start_config,
    load_registry_config,
    load_settings,
    load_settings_without_code,
    restore_run_config,
)
from tasks.config.search_space import Range
from tasks.config.studies import load_study
from tests.support.custom_networks import NETWORK_NAME, change_architecture, write_source_files

TYPED_NAME = "my_lab.typed:create"
TYPED_SOURCE = """
    from __future__ import annotations
    from typing import Literal

    def create(
        num_classes,
        depths: list[int],
        dropout: float = 0,
        pool: Literal["max", "mean"] = "max",
        groups: int = None,
        log=False,
        activation=print,
    ): ...
"""


@pytest.fixture
def path(params_path, tmp_path, monkeypatch):
    """The `params.yaml` of a workspace that has custom networks, and names none of them."""
    write_source_files(tmp_path)
    write_source_files(tmp_path, {"my_lab/typed.py": TYPED_SOURCE})
    (tmp_path / ".plantlab").mkdir()
    monkeypatch.setattr(factory, "_factories", {})
    with patch.dict(os.environ, PLANTLAB_NETWORKS=""):
        yield shutil.copyfile(params_path, tmp_path / "params.yaml")


def load_typed_config(path, *assignments):
    overrides = [f"networks.{TYPED_NAME}.{assignment}" for assignment in assignments]
    return load_settings(path, overrides=overrides, network=TYPED_NAME).run_configs[TYPED_NAME]


def test_parameters_are_set_and_searched_under_a_name_with_dots(path):
    overrides = [
        f"sweep.networks=[pltransformer, {NETWORK_NAME}]",
        f"networks.{NETWORK_NAME}={{width: 8, lr: 0.01}}",
        f"search.{NETWORK_NAME}.width={{low: 4, high: 8}}",
        f"search.{NETWORK_NAME}.width.high=32",
    ]

    settings = load_settings(path, overrides=overrides)

    config = settings.run_configs[NETWORK_NAME]
    assert (config.model.width, config.training.lr) == (8, 0.01)
    assert settings.search_spaces[NETWORK_NAME] == {"width": Range(4, 32)}


def test_settings_follow_the_annotations_and_reach_a_worker(path):
    config = load_typed_config(path, "depths=[1, 2]", "dropout=0.5", "groups=null", "log=true")

    assert vars(config.model) == {
        "code_hash": config.model.code_hash,
        "pretrained": False,
        "depths": (1, 2),
        "dropout": 0.5,
        "pool": "max",
        "groups": None,
        "log": True,
    }
    assert pickle.loads(cloudpickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("assignments", "expected_text"),
    [
        ([], "depths is missing"),
        (["depths=[a]"], "valid integer"),
        (["depths=[1]", "pool=sum"], "'max' or 'mean'"),
        (["depths=[1]", "dropuot=0.1"], "did you mean 'dropout'"),
        (["depths=[1]", "activation=gelu"], "unknown key 'activation'"),
        (["depths=[1]", "code_hash=abc"], "unknown key 'code_hash'"),
    ],
)
def test_invalid_setting_is_refused(path, assignments, expected_text):
    with pytest.raises(PlantlabError, match=expected_text):
        load_typed_config(path, *assignments)


@pytest.mark.parametrize(
    "text",
    [
        "networks:\n  NAME: {}",
        "search: {NAME: {width: [4, 8]}}",
        "sweep: {networks: [ea-hfa, NAME]}",
        "presets: {mine: {sweep: {networks: 'ea-hfa, NAME'}}}",
        "studies: {mine: {variants: {a: null, b: {network: NAME}}}}",
    ],
)
def test_params_allow_a_network_without_importing_it(path, text):
    path.write_text(text.replace("NAME", NETWORK_NAME))

    load_registry_config(path)
    load_settings_without_code(path)

    assert factory._factories == {}
    assert get_config_class(NETWORK_NAME)().width == 16


def test_class_name_in_params_allows_nothing(path):
    path.write_text(f"data: {{classes: [{NETWORK_NAME}]}}")
    allow_configured_networks(path)

    with pytest.raises(PlantlabError, match="was not imported"):
        get_config_class(NETWORK_NAME)


def test_permission_does_not_reach_another_workspace(path, params_path, tmp_path_factory):
    other_root = tmp_path_factory.mktemp("other")
    write_source_files(other_root)
    load_settings(path, network=NETWORK_NAME)

    allow_configured_networks(shutil.copyfile(params_path, other_root / "params.yaml"))

    with pytest.raises(PlantlabError, match="was not imported"):
        get_config_class(NETWORK_NAME)


def test_stored_overrides_allow_nothing(path):
    with pytest.raises(PlantlabError, match="was not imported"):
        load_settings(path, overrides=[f"sweep.networks={NETWORK_NAME}"], trusts_overrides=False)


def test_stored_run_allows_nothing(path):
    allow_configured_networks(path)

    with pytest.raises(PlantlabError, match="was not imported"):
        restore_run_config({"network": NETWORK_NAME, "settings": {}}, {}, "version 1")


def test_trained_network_stays_allowed_and_is_retrained_with_its_own_code(path):
    config = load_settings(path, network=NETWORK_NAME).run_configs[NETWORK_NAME]
    record_trained_network(path.parent, NETWORK_NAME, config.model.code_hash)
    change_architecture(path.parent)
    os.environ["PLANTLAB_WORKSPACE_NETWORKS"] = ""  # as in a new process
    factory._factories.clear()
    allow_configured_networks(path)

    description = {"network": NETWORK_NAME, "settings": vars(config.model)}
    warm_start_config = create_warm_start_config(description, {"k_total": "1"}, {})

    assert vars(warm_start_config.model) == vars(config.model)
    assert get_config_class(NETWORK_NAME)().code_hash != config.model.code_hash


def test_study_varies_a_parameter_of_the_factory(path):
    variants = f"{{narrow: {{width: 4}}, wide: {{network: {NETWORK_NAME}, width: 32}}}}"
    path.write_text(f"studies: {{mine: {{network: {NETWORK_NAME}, variants: {variants}}}}}")

    run_configs = load_study(path, "mine", None, ()).settings.run_configs

    assert [config.model.width for config in run_configs.values()] == [4, 32]
