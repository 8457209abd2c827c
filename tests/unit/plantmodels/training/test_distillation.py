from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training.distillation import add_teacher_targets, compute_teacher_targets
from plantmodels.training.inputs import UNLABELED
from tests.support.inference import (
    DECODE_SIZE,
    create_untrained_model,
    generate_held_out_leaves,
    generate_noise_images,
    get_calibrated_model,
)
from tests.support.training import (
    CLASSES,
    InterruptAfterEpoch,
    create_trainer,
    create_training_data,
    flatten_weights,
)


def add_teacher(teacher, unlabeled_pixels=()):
    data = create_training_data(DECODE_SIZE)
    manifest = SimpleNamespace(get_split=lambda split: [])
    cache = SimpleNamespace(
        feature_directory=None,
        store=SimpleNamespace(load_manifest=lambda version: manifest),
        load_pixels=lambda records, decode_spec: list(
            create_training_data(decode_spec.size).train.pixels
        ),
    )
    return add_teacher_targets(data, cache, teacher, DecodeSpec(DECODE_SIZE), unlabeled_pixels)


@pytest.fixture(scope="module")
def teacher():
    return get_calibrated_model("pltransformer")


@pytest.fixture(scope="module")
def data(teacher):
    return add_teacher(teacher)


def test_feature_targets_are_centered_with_unit_variance(data):
    maps = data.teacher_targets.maps.float()
    assert maps.mean(dim=(0, 3, 4)).abs().max() < 0.01
    for variances in maps.square().mean(dim=(0, 3, 4)):
        assert variances[variances > 0].mean() == pytest.approx(1, abs=0.02)


def test_logits_follow_the_order_of_the_datasets_classes(teacher, data):
    targets = compute_teacher_targets(teacher, data.train.pixels[:8], CLASSES[::-1])
    torch.testing.assert_close(
        targets.logits.flip(1), data.teacher_targets.logits[:8], atol=1e-4, rtol=0
    )


def test_merged_classes_sum_their_probabilities(teacher, data):
    merged_teacher = replace(teacher, classes=["a", "b", "a", "c"])
    targets = compute_teacher_targets(merged_teacher, data.train.pixels[:8], ["a", "b", "c"])
    expected = data.teacher_targets.logits[:8].softmax(dim=1)[:, [0, 2]].sum(dim=1)
    torch.testing.assert_close(targets.logits.softmax(dim=1)[:, 0], expected, atol=1e-4, rtol=0)


def test_teacher_that_lacks_a_class_is_rejected(teacher):
    with pytest.raises(PlantlabError, match=CLASSES[0]):
        add_teacher(replace(teacher, classes=["other", *CLASSES[1:]]))


def test_only_familiar_unlabeled_images_are_added(teacher, data):
    leaves = generate_held_out_leaves(2 * DECODE_SIZE, 8)
    extended = add_teacher(teacher, leaves + generate_noise_images())

    added_labels = extended.train.labels[len(data.train) :].tolist()
    assert added_labels == [UNLABELED] * len(added_labels)
    assert 5 <= len(added_labels) <= len(leaves)
    assert len(extended.teacher_targets.logits) == len(extended.train)
    assert {image.shape for image in extended.train.pixels} == {(DECODE_SIZE, DECODE_SIZE, 3)}


@pytest.mark.parametrize("network", ["pltransformer", "ea-hfa"])
def test_student_learns_from_the_teacher_with_no_label(data, network):
    unlabeled = replace(data.train, labels=np.full(len(data.train), UNLABELED))
    trainer = create_trainer(replace(data, train=unlabeled), network, epochs=4, passes=2)
    trainer.fit()

    first_epoch, *_, last_epoch = trainer.history
    assert last_epoch["train_feature_loss"] < 0.9 * first_epoch["train_feature_loss"]
    assert last_epoch["val_accuracy"] > 2 / len(CLASSES)


def test_resumed_student_equals_an_uninterrupted_one_and_is_saved_alone(data, tmp_path):
    expected = create_trainer(data, epochs=2).fit()
    with pytest.raises(InterruptedError):
        create_trainer(data, epochs=2).fit(InterruptAfterEpoch(), tmp_path / "checkpoint")
    create_trainer(data, epochs=2).fit(checkpoint_path=tmp_path / "checkpoint").save(tmp_path)

    actual = TrainedModel.load(tmp_path)
    assert flatten_weights(actual.network).equal(flatten_weights(expected.network))


def test_teacher_without_feature_maps_teaches_by_its_logits():
    teacher = create_untrained_model("squeezenet1_1", 64)
    trainer = create_trainer(add_teacher(teacher), epochs=1)
    trainer.fit()
    assert {"train_logit_loss", "train_feature_loss"} & trainer.history[0].keys() == {
        "train_logit_loss"
    }
