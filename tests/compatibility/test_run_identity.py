"""A field that is added to a config leaves the keys of stored runs unchanged.

The run keys are those of release 0.6.0, and the checkpoint keys those of commit 7e87027.
"""

import pytest

from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.registry import get_config_class
from tasks.runs.migrations import get_format_1_checkpoint_key
from tasks.runs.spec import RunSpec

RELEASED_KEYS = [
    ("ea-hfa", "e5b3a751646a10fd52d7", "checkpoints/8217fdeb35d58816.safetensors"),
    ("pltransformer", "45bfc7dcd9a7f816bd6f", "checkpoints/c35e1bc940bb4215.safetensors"),
    ("resnet18", "37a04f656fbf2ec0468e", "checkpoints/f21c75f412006272.safetensors"),
]


def compute_keys(network, training_config):
    config = RunConfig(network, get_config_class(network)(), training_config)
    return RunSpec("single", config, "v1").run_key, get_format_1_checkpoint_key(config, "v1", None)


@pytest.mark.parametrize(("network", "run_key", "checkpoint_key"), RELEASED_KEYS)
def test_default_config_has_the_released_keys(network, run_key, checkpoint_key):
    assert compute_keys(network, TrainingConfig()) == (run_key, checkpoint_key)


def test_added_field_changes_the_keys_when_it_is_set():
    network, *released_keys = RELEASED_KEYS[0]

    assert set(compute_keys(network, TrainingConfig(framing="whole"))).isdisjoint(released_keys)
