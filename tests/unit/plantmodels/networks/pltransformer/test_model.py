"""PLTransformer's layers, against worked examples and the reference attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plantmodels import create_model
from plantmodels.networks.pltransformer.dilated_attention import compute_dilated_attention
from plantmodels.networks.pltransformer.downsampler import ChannelAttention, compute_kernel_size
from plantmodels.networks.pltransformer.gathered_attention import compute_gathered_attention
from plantmodels.networks.pltransformer.mrc import MRC
from plantmodels.networks.pltransformer.unfold_attention import compute_unfold_attention

DILATION_SETS = [(1,), (2,), (3,), (1, 2), (1, 2, 3), (2, 3, 4), (3, 4, 5), (1, 2, 3, 4)]
SIZES = st.integers(1, 7)


def create_small_network(**settings):
    return create_model("pltransformer", 3, width=12, depths=(1, 1, 1, 1), **settings)


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("attention", [compute_dilated_attention, compute_gathered_attention])
@given(st.sampled_from(DILATION_SETS), st.tuples(SIZES, SIZES, SIZES), st.integers(1, 2))
def test_attention_matches_unfold_forward_and_backward(
    attention, dilations, shape, heads_per_dilation
):
    torch.manual_seed(0)
    qkv = torch.randn(3, *shape, heads_per_dilation * len(dilations), 4).double().requires_grad_()

    actual = attention(*qkv, dilations)
    expected = compute_unfold_attention(*qkv, dilations)

    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, qkv, grad_output),
        torch.autograd.grad(expected, qkv, grad_output),
    )


def test_attention_in_bf16_is_close_to_float32():
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 8, 8, 3, 24)

    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_dilated_attention(*qkv.bfloat16(), (1, 2, 3))

    assert (actual - compute_unfold_attention(*qkv, (1, 2, 3))).abs().mean() < 0.01


def test_attention_matches_a_worked_example():
    # Equal logits average the window. At dilation 2, a corner sees four corners and five zeros.
    values = torch.arange(9.0).view(1, 3, 3, 1, 1)

    output = compute_dilated_attention(torch.zeros_like(values), values, values, (2,))

    assert output[0, 0, 0].item() == pytest.approx((0 + 2 + 6 + 8) / 9)
    assert output[0, 1, 1].item() == pytest.approx(4 / 9)


def test_mrc_matches_a_worked_example():
    mrc = MRC(1).eval()
    for layer in mrc.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data.fill_(1)
    mrc.reduce.bias.data.zero_()

    z = mrc(torch.tensor([[[[1.0, -2.0, 3.0]]]]))

    # M = (1, 0, 3), T1 = M, T3 = (1, 4, 3), T5 = (5, 8, 7), and the mean is 4/3, in two channels.
    expected = [2 * (total + 4 / 3) for total in (7, 12, 13)]
    assert z.flatten().tolist() == pytest.approx(expected, rel=1e-3)


def test_channel_attention_kernel_size_follows_equation_8():
    assert [compute_kernel_size(count) for count in (16, 64, 144, 576)] == [3, 3, 5, 5]


def test_channel_attention_matches_a_worked_example():
    attention = ChannelAttention(8)
    attention.conv.weight.data = torch.tensor([[[1.0, 0.0, 0.0]]])  # selects the previous channel
    x = torch.arange(1.0, 9.0)

    torch.testing.assert_close(attention(x.view(1, 8, 1, 1)).flatten(), x * torch.sigmoid(x - 1))


@pytest.mark.parametrize("dilations", DILATION_SETS)
def test_every_dilation_set_trains_the_same_number_of_parameters(dilations):
    network = create_small_network(dilations=dilations)

    network.compute_losses(torch.randn(2, 3, 50, 50), torch.tensor([0, 1]), 0)["loss"].backward()

    assert all(parameter.grad is not None for parameter in network.parameters())
    assert count_parameters(network) == count_parameters(create_small_network())


@pytest.mark.parametrize(
    ("setting", "layer_class"), [("mrc", MRC), ("channel_attention", ChannelAttention)]
)
def test_ablation_removes_its_layers(setting, layer_class):
    network = create_small_network(**{setting: False})

    assert layer_class in map(type, create_small_network().modules())
    assert layer_class not in map(type, network.modules())
    assert network(torch.randn(2, 3, 32, 32)).shape == (2, 3)
