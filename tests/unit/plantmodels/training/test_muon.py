import pytest
import torch
from torch import nn

from plantmodels.training.muon import MOMENTUM, Muon


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (16, 4, 3, 3), (16, 8, 1, 1)])
def test_matrix_update_matches_torch_muon(shape):
    torch.manual_seed(0)
    initial = torch.randn(shape)
    memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    actual = nn.Parameter(initial.clone(memory_format=memory_format))
    expected = nn.Parameter(initial.flatten(1).clone())
    options = {"lr": 0.1, "weight_decay": 0.1}
    optimizer = Muon([{"params": [actual], **options}], torch.float32)
    reference = torch.optim.Muon(
        [expected], momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw", **options
    )

    for gradient in torch.randn(3, *shape):
        actual.grad = gradient.clone(memory_format=memory_format)
        expected.grad = gradient.flatten(1)
        optimizer.step()
        reference.step()

    # The tolerance allows for torch's orthogonalization in bf16.
    assert (actual.flatten(1) - expected).norm() < 0.05 * (initial.flatten(1) - expected).norm()


@pytest.mark.parametrize("shape", [(16,), (16, 1, 3, 3), (2, 16)])
def test_other_updates_match_adamw(shape):
    actual = nn.Parameter(torch.ones(shape))
    expected = nn.Parameter(torch.ones(shape))
    actual.grad = expected.grad = torch.randn(shape)

    Muon([{"params": [actual]}], torch.float32).step()
    torch.optim.AdamW([expected], fused=True).step()

    assert torch.equal(actual, expected)


def test_batched_step_matches_separate_ones():
    torch.manual_seed(0)
    shapes = [(8, 8), (24, 8), (8, 9), (8, 4, 3, 3), (16, 40)]
    gradients = [
        scale * torch.randn(shape) for scale, shape in zip((1, 100, 0, 1, 1), shapes, strict=True)
    ]

    def run_step(is_batched):
        weights = [nn.Parameter(torch.ones(shape)) for shape in shapes]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        Muon([{"params": weights, "lr": 1}], torch.float32, is_batched).step()
        return weights

    torch.testing.assert_close(run_step(True), run_step(False), rtol=0, atol=1e-4)
