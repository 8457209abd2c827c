"""Fitting of the out-of-distribution (OOD) detector and of the softmax temperature."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.calibration import (
    compute_calibration_error,
    fit_calibration,
    fit_class_gaussians,
)
from plantmodels.evaluation.saliency import compute_saliency_maps
from plantmodels.evaluation.temperature import fit_temperature
from plantmodels.inference.calibration import Calibration
from plantmodels.inference.trained_model import TrainedModel
from tests.support.inference import (
    NETWORK_NAMES,
    SyntheticPixelCache,
    create_manifest,
    generate_held_out_leaves,
    generate_noise_images,
    get_calibrated_model,
)

pytestmark = pytest.mark.xdist_group("calibrated-models")  # each process trains them once

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.fixture(scope="module", params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=NETWORK_NAMES)
def reloaded_model(request, device, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    get_calibrated_model(request.param).save(directory)
    return TrainedModel.load(directory, device)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_noise_is_out_of_distribution(reloaded_model):
    assert set(reloaded_model.predict_batch(generate_noise_images()).statuses) == {"unfamiliar"}


def test_held_out_leaves_are_in_distribution(reloaded_model):
    statuses = reloaded_model.predict_batch(generate_held_out_leaves()).statuses
    assert np.mean(statuses != "unfamiliar") > 0.8


def test_calibration_changes_no_label(reloaded_model):
    leaves = generate_held_out_leaves()
    expected = replace(reloaded_model, calibration=None).predict_batch(leaves).labels
    assert reloaded_model.predict_batch(leaves).labels == expected


def test_reloaded_model_has_normalized_saliency_maps(reloaded_model):
    saliency_maps = compute_saliency_maps(reloaded_model, generate_held_out_leaves()[0])
    assert {saliency_map.heatmap.max() for saliency_map in saliency_maps} == {1}


@pytest.mark.parametrize(
    ("lab_val_count", "field_val_count", "expected_domains"),
    [(5, 5, ["field", "lab"]), (5, 4, ["lab"]), (4, 4, [""])],
)
def test_domain_needs_five_validation_images(lab_val_count, field_val_count, expected_domains):
    image_counts = {
        ("lab", "train"): 8,
        ("field", "train"): 8,
        ("lab", "val"): lab_val_count,
        ("field", "val"): field_val_count,
    }
    model = get_calibrated_model("pltransformer")
    model = fit_calibration(model, SyntheticPixelCache(), create_manifest(image_counts))
    assert model.calibration.domains == expected_domains
    assert len(model.calibration.limits) == len(expected_domains)


def test_distance_equals_mahalanobis_distance():
    points = torch.randn(400, 90) * torch.linspace(0.1, 2, 90)
    targets = torch.arange(400) % 3
    gaussians = fit_class_gaussians(points + targets[:, None], targets, class_count=4)
    axes = gaussians["axes"]
    precision = axes * (gaussians["scales"] - gaussians["rest"]) @ axes.T
    precision += gaussians["rest"] * torch.eye(90)
    offsets = points[:, None] - gaussians["origins"] - gaussians["centres"][:3]
    expected = (offsets @ precision * offsets).sum(dim=2).amin(dim=1)

    calibration = Calibration([], {name: tensor[None] for name, tensor in gaussians.items()})

    actual = calibration.compute_distances(points)[:, 0]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-2)


def test_reject_examples_raise_their_scores_and_change_no_probability():
    model = get_calibrated_model("pltransformer")
    manifest = create_manifest({("lab", "train"): 160, ("lab", "val"): 40, ("lab", "reject"): 40})
    kind = model.classes[-1]
    labeled_records = [record for record in manifest.records if record.split != "reject"]
    records = [record for record in labeled_records if record.label != kind]
    examples = [record for record in manifest.get_split("reject") if record.label == kind]
    leaves = SyntheticPixelCache().load_pixels(examples, model.decode_spec)

    without_examples, with_examples = (
        fit_calibration(model, SyntheticPixelCache(), manifest).predict_batch(leaves)
        for manifest in (Manifest(records), Manifest(records, reject_records=examples))
    )

    assert np.mean(with_examples.ood_scores - without_examples.ood_scores) > 0.2
    np.testing.assert_array_equal(with_examples.probabilities, without_examples.probabilities)


def test_temperature_corrects_overconfidence():
    true_logits = 2 * torch.randn(6000, 5)
    targets = torch.multinomial(true_logits.softmax(dim=1), 1)[:, 0]
    logits = 3 * true_logits

    def compute_held_out_error(temperature):
        confidences, predictions = (logits[1000:] / temperature).softmax(dim=1).max(dim=1)
        is_correct = predictions == targets[1000:]
        return compute_calibration_error(confidences.numpy(), is_correct.numpy())

    assert compute_held_out_error(1) > 0.15
    assert compute_held_out_error(fit_temperature(logits[:1000], targets[:1000])) < 0.03


def test_perfect_validation_accuracy_does_not_give_certainty():
    logits = 5 * torch.eye(4).repeat(5, 1)
    temperature = fit_temperature(logits, logits.argmax(dim=1))
    assert (logits / temperature).softmax(dim=1).max() < 0.98
