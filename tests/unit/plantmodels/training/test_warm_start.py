from dataclasses import replace

import pytest
import torch

from plantmodels.training.trainer import Trainer
from plantmodels.training.warm_start import resize_classifier_head
from tests.support.training import CPU, create_trainer, flatten_weights


def fine_tune(source, initial_weight_fraction, data=None):
    """Return the model that a warm start from `source.model` produces."""
    data = data or source.data
    return Trainer(source.config, data, CPU, source.model, initial_weight_fraction).fit()


@pytest.mark.parametrize("network_name", ["ea-hfa", "pltransformer", "test_convnext"])
def test_known_classes_keep_their_logits(network_name):
    # With entropy attention, the selected points would depend on the new classes' scores.
    overrides = {"selection": "none"} if network_name == "ea-hfa" else {}
    model = create_trainer(network=network_name, **overrides).model
    first, second, _, last = model.classes
    images = torch.randn(2, 3, 48, 48)

    network = resize_classifier_head(model, [last, "new", first, "newer", second])

    expected = model.network.eval()(images)[:, [0, 1, 3]]
    torch.testing.assert_close(network.eval()(images)[:, [2, 4, 0]], expected)


def test_reordering_the_classes_changes_no_label():
    trainer = create_trainer(network="ea-hfa", epochs=1)
    model = trainer.fit()
    reversed_classes = model.classes[::-1]
    pixels = trainer.data.val.pixels

    network = resize_classifier_head(model, reversed_classes)

    actual = replace(model, classes=reversed_classes, network=network).predict_batch(pixels)
    expected = model.predict_batch(pixels)
    assert actual.labels == expected.labels


def test_final_weights_interpolate_between_initial_and_fine_tuned():
    source = create_trainer(epochs=1)
    initial_weight = source.network.head.weight.clone()

    fine_tuned_weight = fine_tune(source, initial_weight_fraction=0).network.head.weight
    actual = fine_tune(source, initial_weight_fraction=0.25).network.head.weight

    assert not torch.equal(actual, fine_tuned_weight)
    torch.testing.assert_close(actual, 0.75 * fine_tuned_weight + 0.25 * initial_weight)
    assert torch.equal(source.network.head.weight, initial_weight)


def test_weights_are_not_interpolated_if_the_classes_differ():
    source = create_trainer(epochs=1)
    data = replace(source.data, classes=[*source.data.classes[:-1], "new"])

    actual = fine_tune(source, initial_weight_fraction=0.25, data=data)
    expected = fine_tune(source, initial_weight_fraction=0, data=data)

    assert torch.equal(flatten_weights(actual.network), flatten_weights(expected.network))
