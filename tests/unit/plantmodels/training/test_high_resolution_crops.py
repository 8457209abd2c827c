from dataclasses import replace

import numpy as np
import pytest

from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training import trainer as trainer_module
from tests.support.images import create_textured_image, encode_image
from tests.support.shards import write_shard
from tests.support.training import create_trainer


@pytest.fixture
def cache(tmp_path, monkeypatch):
    store = DatasetStore(tmp_path / "store")
    files = [encode_image(create_textured_image(seed=seed), "PNG") for seed in range(6)]
    records = [
        replace(record, label="ab"[index % 2], split="train" if index < 4 else "val")
        for index, record in enumerate(write_shard(store, files, tmp_path))
    ]
    monkeypatch.setattr(DatasetStore, "load_manifest", lambda *_: Manifest(records))
    return PixelCache(store, tmp_path)


def test_crops_come_from_the_larger_decode_and_features_from_the_plain_one(cache, monkeypatch):
    trainer = create_trainer(
        cache, "ea-hfa", transformer="test_vit", image_size=64, zoom=1.5, framing="whole"
    )
    sizes = {}

    def record_size(owner, name, pixels_position):
        function = getattr(owner, name)

        def call_function(*arguments):
            sizes[name] = arguments[pixels_position].shape[1]
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_function)

    record_size(trainer_module, "augment_batch", 0)
    record_size(TrainedModel, "load_frozen_features", 1)

    trainer.train_step(np.arange(4), 1.0)

    assert sizes == {"augment_batch": 96, "load_frozen_features": 64}
