"""The classification loss: label smoothing, class weights and the focal factor."""

import pytest
import torch
import torch.nn.functional as F

from plantmodels.networks.criterion import Criterion, to_probabilities

LOGITS = 3 * torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 4
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 4.0])


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_unit_weights_give_cross_entropy(label_smoothing):
    actual = Criterion(label_smoothing, class_weights=torch.ones(4))(LOGITS, LABELS)

    expected = F.cross_entropy(LOGITS, LABELS, label_smoothing=label_smoothing)
    assert actual.item() == pytest.approx(expected.item())


def test_weighted_focal_loss_follows_its_definition():
    likelihoods = LOGITS.softmax(dim=1)[torch.arange(12), LABELS]
    expected = -(WEIGHTS[LABELS] * (1 - likelihoods) ** 2 * likelihoods.log()).mean()

    criterion = Criterion(focal_gamma=2, class_weights=WEIGHTS)

    for targets in (LABELS, to_probabilities(LABELS, 4)):
        assert criterion(LOGITS, targets).item() == pytest.approx(expected.item(), rel=1e-5)


def test_micro_batches_add_up_to_the_batch():
    criterion = Criterion(0.05, 1.5, WEIGHTS)

    parts = 3 * criterion(LOGITS[:3], LABELS[:3]) + 9 * criterion(LOGITS[3:], LABELS[3:])

    assert parts.item() / 12 == pytest.approx(criterion(LOGITS, LABELS).item(), rel=1e-5)


def test_focal_gradient_is_finite_for_a_certain_prediction():
    logits = torch.tensor([[100.0, 0.0]], requires_grad=True)

    Criterion(focal_gamma=0.5)(logits, torch.tensor([0])).backward()

    assert logits.grad.isfinite().all()
