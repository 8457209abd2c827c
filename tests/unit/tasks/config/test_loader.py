import json
import math
import re
from dataclasses import replace

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.networks.registry import get_config_class
from tasks.config.loader import create_warm_start_config, load_settings
from tasks.config.schema import parse_duration
from tasks.config.search_space import Range
from tests.support.params import write_edited_params


@pytest.fixture(scope="module")
def paper_settings(params_path):
    return load_settings(params_path, "paper")


def select_fields(config, names):
    return {name: getattr(config, name) for name in names}


@pytest.mark.parametrize("preset", ["default", "quick", "large", "paper", "debug"])
def test_preset_searches_the_published_hyperparameters(params_path, preset):
    search_spaces = load_settings(params_path, preset).search_spaces
    assert set(search_spaces["ea-hfa"]) == {"k", "alpha", "t_start", "t_end", "t_shape", "lr"}
    assert set(search_spaces["pltransformer"]) == {"dilations", "lr"}


def test_paper_preset_has_published_architectures_and_no_budget(paper_settings):
    for network, config in paper_settings.run_configs.items():
        assert config.model == get_config_class(network)()
    assert parse_duration(paper_settings.sweep.budget) == math.inf


def test_paper_preset_trains_ea_hfa_as_published(paper_settings):
    config = paper_settings.run_configs["ea-hfa"].training
    expected = {
        "optimizer": "adam",
        "lr": 1e-4,
        "weight_decay": 1e-4,
        "batch_size": 128,
        "epochs": 150,
        "decode_spec": DecodeSpec(256, "center"),
        "image_size": 224,
        "normalize": "dataset",
        "precision": "float32",
    }
    assert select_fields(config, expected) == expected
    assert config.get_lr_scale(0) == 1
    assert config.lr * config.get_lr_scale(1) == pytest.approx(1e-5)


def test_paper_preset_trains_pltransformer_as_published(paper_settings):
    config = paper_settings.run_configs["pltransformer"].training
    expected = {"optimizer": "adam", "lr": 1e-4, "batch_size": 64, "epochs": 200, "passes": 4}
    expected["precision"] = "float32"
    assert select_fields(config, expected) == expected


def test_override_replaces_per_network_values(params_path):
    settings = load_settings(params_path, "paper", ["train.epochs=3", "train.lr=2e-4"])
    for config in settings.run_configs.values():
        assert (config.training.epochs, config.training.lr) == (3, 2e-4)


def test_overridden_key_is_not_searched(params_path):
    settings = load_settings(params_path, "paper", ["train.lr=1e-4", "networks.ea-hfa.k=[8,4,2,1]"])
    assert settings.run_configs["ea-hfa"].model.k == (8, 4, 2, 1)
    assert set(settings.search_spaces["ea-hfa"]) == {"alpha", "t_start", "t_end", "t_shape"}


def test_overridden_duration_disables_min_steps(params_path):
    configs = load_settings(params_path, None, ["networks.ea-hfa.epochs=2"]).run_configs
    assert configs["ea-hfa"].training.min_steps == 0
    assert configs["pltransformer"].training.min_steps == 500


def test_override_adds_changes_and_removes_search_domains(params_path):
    overrides = [
        "search.ea-hfa.batch_size={low: 8, high: 64}",
        "search.ea-hfa.alpha.high=2",
        "search.ea-hfa.t_end=null",
    ]
    settings = load_settings(params_path, None, overrides)
    search_space = settings.search_spaces["ea-hfa"]
    assert search_space["batch_size"] == Range(8, 64)
    assert search_space["alpha"].high == 2
    assert "t_end" not in search_space
    assert settings.min_batch_size == 8


def test_timm_name_with_dots_is_configurable(params_path):
    overrides = ["sweep.networks=ea-hfa,resnet18.a1_in1k", "networks.resnet18.a1_in1k.epochs=2"]
    settings = load_settings(params_path, None, overrides)
    assert settings.run_configs["resnet18.a1_in1k"].training.epochs == 2
    assert list(settings.search_spaces["resnet18.a1_in1k"]) == ["lr"]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("  batch_size: 32", "  batchsize: 32", "'train.batchsize'; did you mean 'batch_size'?"),
        ("\nsearch:", "\nserach:", "'serach'; did you mean 'search'?"),
        ("    k: [256", "    K: [256", "'networks.ea-hfa.K'; did you mean 'k'?"),
        ("  ea-hfa:", "  eahfa:", "'networks.eahfa'; did you mean 'ea-hfa'?"),
        ("{budget: 30m", "{buget: 30m", "'presets.quick.sweep.buget'; did you mean 'budget'?"),
        ("alpha: {low", "alpha: {lo", "'search.ea-hfa.alpha.lo'; did you mean 'low'?"),
        ("  finalists: 2", "  finalists: 2\n  finalists: 3", "duplicate key"),
        ("  finalists: 2", "\tfinalists: 2", "not valid YAML at line"),
        ("  finalists: 2", "  finalists: two", "In sweep, finalists is 'two'"),
        ("  finalists: 2", "  finalists: -7", "finalists must be 1 or more, not -7"),
        ("k: [256, 128, 64, 32] #", "k: [256, 128, 64] #", "In networks.ea-hfa, "),
        ("[1, 2, 3, 4]]", "[1, 2, 3, 4, 5]]", "multiple of 5"),
        ("test: 0.10", "test: 0.30", "add up to 1"),
        ("budget: 4h", "budget: 30", "'30' is not a length of time"),
        ("preset: default", "preset: quik", "'quik'; did you mean 'quick'?"),
    ],
)
def test_invalid_params_raise_a_single_line_error(
    params_path, tmp_path, old_text, new_text, expected_message
):
    invalid_path = write_edited_params(params_path, tmp_path, old_text, new_text)
    with pytest.raises(PlantlabError, match=re.escape(expected_message)) as error:
        load_settings(invalid_path)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_load_identically(params_path, tmp_path, encoding):
    (tmp_path / "params.yaml").write_text(params_path.read_text(), encoding, newline="\r\n")
    assert load_settings(tmp_path / "params.yaml") == load_settings(params_path)


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", "1 Hour 30 min", "5400s"])
def test_parse_duration_accepts_common_spellings(text):
    assert parse_duration(text) == 5400


def test_serialized_settings_keep_their_stored_keys(paper_settings):
    stored = json.loads(json.dumps(paper_settings.to_dict()))
    assert list(stored)[-3:] == ["runs", "spaces", "baselines"]
    assert list(stored["runs"]["ea-hfa"]) == ["network", "model", "recipe"]
    assert stored["spaces"]["ea-hfa"]["lr"] == {"low": 3e-5, "high": 3e-4, "log": True}


def test_warm_start_rejects_a_different_image_size():
    description = {"network": "pltransformer", "settings": {}}
    parameters = {"image_size": "64"}
    config = create_warm_start_config(description, parameters, {})
    tuned_config = create_warm_start_config(description, parameters, {"lr": 0.5})
    assert tuned_config.training == replace(config.training, lr=0.5)
    with pytest.raises(PlantlabError, match=r"image_size \(64\).* 96"):
        create_warm_start_config(description, parameters, {"image_size": 96})


@pytest.mark.parametrize(
    ("value", "expected"), [("null", None), ("[]", ()), ("[0, ' control']", ("0", "control"))]
)
def test_healthy_classes_are_parsed_as_names(params_path, value, expected):
    settings = load_settings(params_path, overrides=[f"data.healthy={value}"])
    assert settings.data.healthy == expected


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("search.ea-hfa.width=[32, 64]", True),
        ("search.ea-hfa.zoom=[1, 2]", False),  # only the CNN sees augmented images
        ("sweep.trial_members=all", False),
        ("networks.ea-hfa.transformer=none", False),
    ],
)
def test_trials_are_head_only_if_the_head_sees_every_searched_key(params_path, override, expected):
    settings = load_settings(params_path, None, ["networks.ea-hfa.transformer=test_vit", override])

    assert settings.has_head_only_trials("ea-hfa") == expected
    assert not settings.has_head_only_trials("pltransformer")
