from dataclasses import replace

import pytest
import torch

from plantmodels.networks.ea_hfa.config import HEAD_KEYS
from plantmodels.training import head_trials
from plantmodels.training.trainer import Trainer
from tests.support.training import (
    CPU,
    InterruptAfterEpoch,
    create_run_config,
    create_training_data,
    flatten_weights,
)

IMAGE_SIZE = 64
CONFIG = create_run_config(
    "ea-hfa", transformer="test_vit", image_size=IMAGE_SIZE, tuned_blocks=1, epochs=2
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    feature_directory = tmp_path_factory.mktemp("features")
    return replace(create_training_data(IMAGE_SIZE), feature_directory=feature_directory)


def create_head_trainer(data, **overrides):
    return Trainer(CONFIG.apply_overrides(**overrides), data, CPU, is_head_only=True)


def test_head_keys_are_settings():
    assert CONFIG.to_flat_dict().keys() >= HEAD_KEYS


def test_result_does_not_depend_on_the_trials_before_it(data):
    head_trials._load_transformer.cache_clear()
    first = create_head_trainer(data).fit().network
    create_head_trainer(data, alpha=1.0, k=(64, 32, 16, 8)).fit()
    repeated = create_head_trainer(data).fit().network

    assert repeated.transformer is first.transformer
    assert torch.equal(flatten_weights(repeated), flatten_weights(first))


def test_head_has_the_layers_of_the_ensembles_head(data):
    head_state = create_head_trainer(data).network.state_dict()
    ensemble_state = Trainer(CONFIG, data, CPU).network.state_dict()

    assert all(ensemble_state[key].shape == tensor.shape for key, tensor in head_state.items())
    assert {key.split(".")[0] for key in ensemble_state.keys() - head_state.keys()} == {
        "cnn",
        "probe",
        "tuned_blocks",
        "member_weights",
    }


def test_resumed_trial_equals_an_uninterrupted_one(data, tmp_path):
    checkpoint_path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(InterruptedError):
        create_head_trainer(data).fit(InterruptAfterEpoch(), checkpoint_path)

    resumed = create_head_trainer(data).fit(checkpoint_path=checkpoint_path).network

    expected = create_head_trainer(data).fit().network
    assert torch.equal(flatten_weights(resumed), flatten_weights(expected))
