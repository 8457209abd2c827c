from dataclasses import replace

import pytest

from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.registry import get_config_class
from tasks.runs.migrations import get_format_1_checkpoint_key
from tasks.runs.spec import RunSpec, WarmStart


def create_config(network):
    return RunConfig(network, get_config_class(network)(), TrainingConfig())


SPEC = RunSpec("single", create_config("ea-hfa"), "abc")


def test_run_key_is_stable_across_releases():
    """Stored checkpoints and flow state are found by this key."""
    assert SPEC.run_key == "a3770f58177bc4d98112"


@pytest.mark.parametrize(
    "changes",
    [
        {"stage": "confirm"},
        {"config": SPEC.config.apply_overrides(seed=1)},
        {"config": SPEC.config.apply_overrides(alpha=0.11)},
        {"dataset_version": "abd"},
        {"warm_start": WarmStart("3", "key", "abc", 0.3)},
        {"code_hash": "123"},
    ],
)
def test_run_key_changes_with_each_input(changes):
    assert replace(SPEC, **changes).run_key != SPEC.run_key


def test_run_key_ignores_the_flow_and_display_name():
    other = replace(SPEC, flow_key="flows/2", deadline=1, label="other", trial_number=7)

    assert other.run_key == SPEC.run_key


def test_flow_of_format_1_keeps_its_file_names():
    spec = RunSpec(
        "confirm",
        create_config("resnet18.a1_in1k"),
        "abc",
        flow_key="flows/1",
        trial_number=2,
        has_format_1_paths=True,
    )

    assert spec.model_key == "flows/1/models/resnet18-a1_in1k-2-seed-42"


@pytest.mark.parametrize(
    ("network", "warm_start_version", "expected"),
    [
        ("ea-hfa", None, "ed7abb1bfd94ae7f"),
        ("pltransformer", "3", "87045a9d3720675d"),
        ("resnet18", None, "c4c9c30a3aa3fc35"),
        ("alexnet", None, "080dd754e916864d"),
    ],
)
def test_format_1_checkpoint_key_matches_release_7e87027(network, warm_start_version, expected):
    actual = get_format_1_checkpoint_key(create_config(network), "abc", warm_start_version)

    assert actual == f"checkpoints/{expected}.safetensors"
