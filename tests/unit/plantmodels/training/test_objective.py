"""Class weights, focal loss, mixup and multi-label targets, in the training loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from plantmodels.data.image_dataset import encode_label_sets
from plantmodels.training.objective import compute_class_weights, mix_batch
from tests.support.training import (
    CLASSES,
    InterruptAfterEpoch,
    create_trainer,
    create_training_data,
    flatten_weights,
    requires_gpu,
)

ALL_SETTINGS = {"class_weights": "balanced", "focal_gamma": 2.0, "mixup": 0.4}


def add_second_label(images):
    """Give every image of the first class the second class too."""
    label_sets = [CLASSES[:2] if label == 0 else [CLASSES[label]] for label in images.labels]
    return replace(images, label_probabilities=encode_label_sets(label_sets, CLASSES))


def test_balanced_weights_give_each_class_the_same_total():
    frequencies = torch.tensor([90.0, 9.0, 1.0])

    weights = compute_class_weights(frequencies, exponent=-1)

    assert (weights * frequencies).tolist() == pytest.approx([100 / 3] * 3)


def test_class_weights_count_oversampled_images():
    data = create_training_data(48)
    data = replace(data, oversampling_counts=np.where(data.train.labels == 0, 4, 1))

    weights = create_trainer(data, class_weights="sqrt").criterion.class_weights

    assert (weights / weights[0]).tolist() == pytest.approx([1, 2, 2, 2])


def test_mixup_blends_images_and_targets_alike():
    targets = torch.eye(6)
    images = targets[:, :, None, None].expand(6, 6, 2, 2)

    mixed_images, mixed_targets = mix_batch([images, targets], 1.0, np.random.default_rng(0))

    assert torch.allclose(mixed_images[:, :, 0, 0], mixed_targets)
    assert mixed_targets.sum(dim=1).tolist() == pytest.approx([1] * 6)
    assert (mixed_targets > 0).sum() == 12


@pytest.mark.parametrize("name", ["focal_gamma", "mixup"])
def test_setting_changes_the_loss(name):
    losses = [
        create_trainer(**settings).train_step(np.arange(8), 0.5)["loss"].item()
        for settings in ({"head_dropout": 0}, {"head_dropout": 0, name: ALL_SETTINGS[name]})
    ]

    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


def test_resumed_run_with_mixup_equals_an_uninterrupted_one(tmp_path):
    settings = ALL_SETTINGS | {"epochs": 2, "passes": 0.2}
    with pytest.raises(InterruptedError):
        create_trainer(**settings).fit(InterruptAfterEpoch(), tmp_path / "checkpoint")

    resumed = create_trainer(**settings).fit(checkpoint_path=tmp_path / "checkpoint")

    expected = create_trainer(**settings).fit()
    assert torch.equal(flatten_weights(resumed.network), flatten_weights(expected.network))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_multi_label_data_gives_a_label_rule(device):
    data = create_training_data(48)
    data = replace(data, train=add_second_label(data.train), val=add_second_label(data.val))
    trainer = create_trainer(data, "ea-hfa", torch.device(device), epochs=2, **ALL_SETTINGS)

    model = trainer.fit()

    assert model.label_rule.class_indices == (0, 1)
    label_sets = [labels for labels, _ in model.predict_batch(data.val.pixels).diagnoses]
    expected_sets = [set(np.array(CLASSES)[row > 0]) for row in data.val.label_probabilities]
    is_correct = [
        set(labels) == expected for labels, expected in zip(label_sets, expected_sets, strict=True)
    ]
    assert trainer.history[-1]["val_accuracy"] == pytest.approx(np.mean(is_correct), abs=0.05)
    if device == "cuda":
        assert trainer.step_runner.captured_step
