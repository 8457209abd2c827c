"""The Triton kernels against `unfold`. Without a GPU, Triton's interpreter runs them."""

import pytest
import torch

from plantmodels.common.hardware import select_device
from plantmodels.networks.pltransformer.unfold_attention import compute_unfold_attention

DEVICE = select_device()
DTYPES = [torch.float32, torch.bfloat16] if DEVICE.type == "cuda" else [torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("dilations", "height", "width", "head_count", "head_dim", "input_std"),
    [
        ((1, 2, 3), 5, 7, 3, 24, 1),
        ((1, 2, 3), 4, 4, 6, 12, 1),
        ((3, 5), 2, 9, 4, 9, 1),
        ((1,), 1, 1, 3, 24, 1),
        ((1, 2), 3, 3, 2, 24, 20),  # logits that would overflow a naive softmax
    ],
)
def test_output_and_gradient_match_unfold(
    dtype, dilations, height, width, head_count, head_dim, input_std
):
    pytest.importorskip("triton")
    from plantmodels.kernels.gpu_attention import compute_gpu_attention, create_head_dilations

    torch.manual_seed(0)
    qkv = input_std * torch.randn(2, height, width, 3, head_count, head_dim, device=DEVICE)
    qkv = qkv.to(dtype).requires_grad_()

    output = compute_gpu_attention(qkv, create_head_dilations(dilations, head_count, DEVICE))
    expected_output = compute_unfold_attention(*qkv.double().unbind(3), dilations)
    grad_output = torch.randn_like(output)
    (gradient,) = torch.autograd.grad(output, qkv, grad_output)
    (expected_gradient,) = torch.autograd.grad(expected_output, qkv, grad_output.double())

    tolerance = (1e-5 if dtype == torch.float32 else 1e-2) * input_std
    for actual, expected in ((output, expected_output), (gradient, expected_gradient)):
        assert (actual - expected).double().norm() <= tolerance * expected.double().norm()
