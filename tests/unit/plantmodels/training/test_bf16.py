"""These emulate bf16, so that a CPU without it still runs the default path of one that has it."""

from dataclasses import replace

import pytest

from plantmodels.common import hardware
from plantmodels.evaluation.calibration import compute_network_outputs
from plantmodels.training.distillation import compute_teacher_targets
from plantmodels.training.trainer import Trainer
from tests.support.training import CLASSES, CPU, create_run_config, create_training_data

IMAGE_SIZE = 64
ENSEMBLE = {"network": "ea-hfa", "transformer": "test_vit", "tuned_blocks": 1}


@pytest.fixture(autouse=True)
def native_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "has_native_bf16", lambda device: True)


def train_one_epoch(feature_directory, is_head_only=False, **overrides):
    config = create_run_config(image_size=IMAGE_SIZE, epochs=1, passes=0.2, **overrides)
    data = replace(create_training_data(IMAGE_SIZE), feature_directory=feature_directory)
    trainer = Trainer(config, data, CPU, is_head_only=is_head_only)
    trainer.fit()
    return trainer


@pytest.mark.parametrize(
    "overrides",
    [ENSEMBLE, {"network": "ea-hfa"}, {"network": "pltransformer"}, {"network": "test_resnet"}],
    ids=lambda overrides: overrides.get("transformer", overrides["network"]),
)
def test_network_trains_and_predicts_in_bf16(tmp_path, overrides):
    trainer = train_one_epoch(tmp_path, **overrides)
    pixels = trainer.data.val.pixels

    assert trainer.history[-1]["train_loss"] > 0
    assert compute_network_outputs(trainer.model, pixels).logits.isfinite().all()
    assert compute_teacher_targets(trainer.model, pixels, CLASSES).logits.isfinite().all()


def test_head_trains_alone_in_bf16(tmp_path):
    trainer = train_one_epoch(tmp_path, is_head_only=True, **ENSEMBLE)
    assert trainer.history[-1]["train_loss"] > 0
