"""Each Numba kernel against PyTorch's layer, forward and backward."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from plantmodels import create_model
from plantmodels.common.hardware import supports_cpu_kernels
from plantmodels.kernels.batch_norm import HARDSWISH, IDENTITY, RELU, apply_batch_norm
from plantmodels.kernels.cpu_patches import create_cpu_patches
from plantmodels.kernels.patching import MethodPatcher
from plantmodels.kernels.window_attention import compute_window_attention
from plantmodels.networks.pltransformer.unfold_attention import compute_unfold_attention
from tests.support.training import CPU, flatten_gradients

pytestmark = pytest.mark.skipif(not supports_cpu_kernels(CPU, bf16=False), reason="needs AVX2")

SUPPORTS_BF16 = supports_cpu_kernels(CPU, bf16=True)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16] if SUPPORTS_BF16 else [torch.float32])
SIZES = st.integers(1, 9)
CHANNEL_COUNTS = st.sampled_from([2, 15, 16, 24, 49])
ACTIVATIONS = {IDENTITY: nn.Identity(), RELU: F.relu, HARDSWISH: F.hardswish}


def create_input(dtype, *shape):
    torch.manual_seed(sum(shape))
    return torch.randn(shape).to(dtype).requires_grad_()


def randomize_parameters(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def assert_matches_reference(kernel, reference, inputs, parameters=()):
    """Compare outputs and gradients. `reference` runs in float32, so it adds no rounding error."""
    leaves = [*inputs, *parameters]
    output = kernel(*inputs)
    expected_output = reference(*(tensor.float() for tensor in inputs))
    grad_output = torch.randn(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(output, leaves, grad_output)
    expected_gradients = torch.autograd.grad(expected_output, leaves, grad_output.float())

    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 1e-2
    pairs = zip([output, *gradients], [expected_output, *expected_gradients], strict=True)
    for actual, expected in pairs:
        assert actual.shape == expected.shape
        assert (actual.float() - expected).norm() <= tolerance * (expected.float().norm() + 0.1)


@given(DTYPES, CHANNEL_COUNTS, SIZES, st.sampled_from(list(ACTIVATIONS)), st.booleans())
def test_batch_norm_matches_torch(dtype, channel_count, height, activation, has_shortcut):
    inputs = [create_input(dtype, 3, channel_count, height, 2)]
    if has_shortcut and activation != HARDSWISH:
        inputs.append(torch.randn_like(inputs[0]).requires_grad_())
    layer = randomize_parameters(nn.BatchNorm2d(channel_count))
    reference_layer = copy.deepcopy(layer)  # with its own running statistics
    reference_layer.weight = layer.weight
    reference_layer.bias = layer.bias

    def apply_reference(x, shortcut=0):
        return ACTIVATIONS[activation](reference_layer(x) + shortcut)

    kernel = partial(apply_batch_norm, layer, activation)
    assert_matches_reference(kernel, apply_reference, inputs, layer.parameters())
    torch.testing.assert_close(layer.state_dict(), reference_layer.state_dict())


def test_batch_norm_resolves_a_small_variance_beside_a_large_mean():
    x = create_input(torch.float32, 4, 3, 20, 20) * 0.1 + 300

    output = apply_batch_norm(nn.BatchNorm2d(3), IDENTITY, x)

    assert output.std().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("activation", [RELU, HARDSWISH])
def test_batch_norm_propagates_nan(activation):
    x = torch.randn(4, 3, 20, 20)
    x[1, 0, 5, 5] = torch.nan

    assert apply_batch_norm(nn.BatchNorm2d(3), activation, x)[:, 0].isnan().all()


@given(
    dtype=DTYPES,
    dilations=st.sampled_from([(1,), (1, 2, 3), (3, 5)]),
    height=SIZES,
    width=SIZES,
    head_dim=CHANNEL_COUNTS,
    heads_per_dilation=st.integers(1, 2),
)
def test_window_attention_matches_unfold(
    dtype, dilations, height, width, head_dim, heads_per_dilation
):
    qkv = create_input(dtype, 2, height, width, 3, heads_per_dilation * len(dilations), head_dim)

    assert_matches_reference(
        partial(compute_window_attention, dilations=dilations),
        lambda qkv: compute_unfold_attention(*qkv.unbind(3), dilations),
        [qkv],
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pltransformer", {"width": 12, "depths": (1, 1, 1, 1), "head_dropout": 0}),
        ("ea-hfa", {"backbone": "test_resnet", "width": 16, "selection": "none"}),
        ("test_efficientnet", {}),
        ("mobilenetv3_small_050", {}),
        ("test_convnext", {}),
        ("test_vit", {}),
    ],
)
def test_patched_network_has_the_same_gradient_and_is_restored(name, settings):
    torch.manual_seed(0)
    reference = create_model(name, 3, False, 64, **settings).to(memory_format=torch.channels_last)
    for layer in reference.modules():
        if isinstance(layer, nn.BatchNorm2d):  # some start at zero, which would hide their branch
            nn.init.uniform_(layer.weight, 0.5, 1)
    patched = copy.deepcopy(reference)
    patcher = MethodPatcher(create_cpu_patches(patched, bf16=True))  # a superset of float32's
    images = torch.randn(6, 3, 64, 64)
    thread_count = torch.get_num_threads()

    for network, context in ((reference, MethodPatcher()), (patched, patcher)):
        torch.manual_seed(0)
        with context:
            loss = network.compute_losses(images, torch.arange(6) % 3, 0.5)["loss"]
        loss.backward()

    assert patcher.patches
    expected_gradient = flatten_gradients(reference)
    assert (flatten_gradients(patched) - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    torch.testing.assert_close(patched.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)
    assert not any(method_name in vars(layer) for layer, method_name in patcher.patches)
    assert torch.get_num_threads() == thread_count
