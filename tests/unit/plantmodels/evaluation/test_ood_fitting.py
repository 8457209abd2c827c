"""The out-of-distribution (OOD) detector, on simulated outputs of an ensemble."""

import pytest
import torch
import torch.nn.functional as F

from plantmodels.evaluation.calibration import (
    LabeledOutputs,
    create_calibration,
    fit_domain_tensors,
)
from plantmodels.evaluation.ood_fitting import compute_signal_weights, fit_ood_threshold
from plantmodels.inference.calibration import Calibration
from plantmodels.inference.ood_detector import MEDIAN_SCORE
from plantmodels.networks.base import NetworkOutputs
from plantmodels.networks.frozen_transformer import STATISTIC_COUNT

CLASS_COUNT = 3
FROZEN_SIZE = 24 * STATISTIC_COUNT


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def simulate_outputs(image_count, crop=0, crop_strength=1.0):
    """Return outputs in which only the frozen embedding depends on `crop`."""
    crop_mean = torch.randn(FROZEN_SIZE, generator=torch.Generator().manual_seed(crop + 100))
    own_mean = torch.randn(FROZEN_SIZE, generator=torch.Generator().manual_seed(100))
    targets = torch.arange(image_count) % CLASS_COUNT
    one_hot = F.one_hot(targets, CLASS_COUNT).float()
    member_logits = 4 * one_hot[:, None] + torch.randn(image_count, 3, CLASS_COUNT)
    noise = 0.5 * torch.randn(image_count, FROZEN_SIZE)
    outputs = NetworkOutputs(
        logits=member_logits.mean(dim=1),
        embedding=one_hot.repeat(1, 30) + torch.randn(image_count, 30 * CLASS_COUNT),
        member_logits=member_logits,
        frozen_embedding=own_mean.lerp(crop_mean, crop_strength) + noise,
    )
    return LabeledOutputs(outputs, targets)


def fit_simulated_calibration(reject_examples=None):
    torch.manual_seed(1)
    tensors = fit_domain_tensors(simulate_outputs(200), simulate_outputs(600), reject_examples)
    return create_calibration({"lab": tensors})


def compute_flagged_fraction(calibration, **options):
    torch.manual_seed(2)
    _, scores = calibration(simulate_outputs(1000, **options).outputs)
    return (scores > 1).float().mean().item()


def test_another_crop_is_flagged_and_familiar_images_pass():
    calibration = fit_simulated_calibration()
    assert compute_flagged_fraction(calibration, crop=1) > 0.95
    assert compute_flagged_fraction(calibration) == pytest.approx(0.05, abs=0.025)


def test_scores_are_positive_with_a_fixed_median():
    _, scores = fit_simulated_calibration()(simulate_outputs(1000).outputs)
    assert scores.min() > 0
    assert scores.median() == pytest.approx(MEDIAN_SCORE, abs=0.03)


def test_disagreement_of_members_raises_the_score():
    calibration = fit_simulated_calibration()
    outputs = simulate_outputs(100).outputs
    member_logits = outputs.member_logits.clone()
    member_logits[:, -1] = member_logits[:, -1].roll(1, dims=1)

    _, scores = calibration(outputs._replace(member_logits=member_logits))

    assert (scores > calibration(outputs)[1]).float().mean() > 0.95


def test_reject_examples_expose_a_closely_related_crop():
    related_crop = {"crop": 1, "crop_strength": 0.2}
    calibration = fit_simulated_calibration(simulate_outputs(30, **related_crop).outputs)

    assert compute_flagged_fraction(fit_simulated_calibration(), **related_crop) < 0.5
    assert compute_flagged_fraction(calibration, **related_crop) > 0.8
    assert compute_flagged_fraction(calibration) < 0.09


@pytest.mark.parametrize(
    ("example_count", "example_crop"), [(1, 2), (200, 2), (10, 0)], ids=["one", "many", "familiar"]
)
def test_unhelpful_reject_examples_do_no_harm(example_count, example_crop):
    calibration = fit_simulated_calibration(simulate_outputs(example_count, example_crop).outputs)
    related_crop = {"crop": 1, "crop_strength": 0.5}

    expected = compute_flagged_fraction(fit_simulated_calibration(), **related_crop)
    assert compute_flagged_fraction(calibration, **related_crop) > expected - 0.03
    assert compute_flagged_fraction(calibration) < 0.09


def test_saved_domains_of_different_sizes_give_their_lowest_score():
    reject_examples = simulate_outputs(5, crop=2).outputs
    tensors_by_domain = {
        domain: fit_domain_tensors(
            simulate_outputs(image_count, crop), simulate_outputs(40, crop), reject_examples
        )
        for domain, image_count, crop in (("field", 30, 1), ("lab", 90, 0))
    }
    outputs = simulate_outputs(50, crop=1, crop_strength=0.5).outputs
    field_scores, lab_scores = (
        create_calibration({domain: tensors})(outputs)[1]
        for domain, tensors in tensors_by_domain.items()
    )
    saved_tensors = create_calibration(tensors_by_domain).state_dict()

    _, scores = Calibration(list(tensors_by_domain), saved_tensors)(outputs)

    torch.testing.assert_close(scores, field_scores.minimum(lab_scores), rtol=1e-3, atol=1e-3)


def test_one_image_gives_finite_scores():
    image = simulate_outputs(1)
    calibration = create_calibration({"": fit_domain_tensors(image, image, image.outputs)})
    assert calibration(simulate_outputs(20).outputs)[1].isfinite().all()


def test_inaccurate_model_relies_on_the_main_signal_alone():
    weights = compute_signal_weights(["distance", "one_class", "uncertainty"], accuracy=0.4)
    assert weights.tolist() == [0, 1, 0]


@pytest.mark.parametrize("val_count", [5, 10, 20, 40, 200])
def test_threshold_accepts_unseen_scores_at_any_sample_size(val_count):
    skewed_scores = (0.3 * torch.randn(200, val_count + 200)).exp()
    fractions = [
        (scores[val_count:] <= fit_ood_threshold(scores[:val_count])).float().mean()
        for scores in skewed_scores
    ]
    assert 0.88 < torch.stack(fractions).mean() < 0.98


def test_one_outlier_does_not_set_the_threshold():
    scores = (0.3 * torch.randn(25)).exp()
    assert fit_ood_threshold(torch.cat([scores, torch.tensor([50.0])])) < 4
