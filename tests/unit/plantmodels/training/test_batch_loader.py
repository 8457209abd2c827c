"""Preloading changes no result, and runs on the same data share one copy."""

from dataclasses import replace

import numpy as np
import pytest

from plantmodels.common.hardware import select_device
from plantmodels.inference.feature_cache import FeatureCache
from plantmodels.training import batch_loader
from tests.support.training import create_trainer, create_training_data, flatten_weights


@pytest.fixture
def create_ensemble_trainer(tmp_path):
    data = create_training_data(64)
    data = replace(data, train=replace(data.train), val=replace(data.val))
    data = replace(data, feature_directory=tmp_path)
    settings = {"transformer": "test_vit", "image_size": 64, "epochs": 1, "gpu_fast_paths": True}
    return lambda **overrides: create_trainer(data, "ea-hfa", **settings | overrides)


def set_memory_limit(monkeypatch, byte_count):
    monkeypatch.setattr(batch_loader, "get_dataset_memory_limit", lambda _device: byte_count)


@pytest.mark.parametrize(("memory_limit", "expected_count"), [(1000, 0), (1e9, 2)])
def test_preloading_changes_no_weight(
    create_ensemble_trainer, monkeypatch, memory_limit, expected_count
):
    expected = create_ensemble_trainer()
    expected.fit()
    set_memory_limit(monkeypatch, memory_limit)
    actual = create_ensemble_trainer()

    actual.fit()

    assert len(actual.data.train.device_tensors) == expected_count
    assert flatten_weights(actual.network).equal(flatten_weights(expected.network))
    assert actual.history[0]["val_loss"] == expected.history[0]["val_loss"]


def test_features_are_shared_only_with_the_same_transformer(create_ensemble_trainer, monkeypatch):
    set_memory_limit(monkeypatch, 1e9)
    device = select_device()
    create_ensemble_trainer(device=device).preload_data()
    monkeypatch.setattr(FeatureCache, "load_features", lambda *_: pytest.fail("read from disk"))

    trainer = create_ensemble_trainer(device=device, lr=0.1)
    trainer.preload_data()
    trainer.train_step(np.arange(16), 0.5)

    with pytest.raises(pytest.fail.Exception, match="read from disk"):
        create_ensemble_trainer(device=device, tuned_blocks=1).preload_data()
