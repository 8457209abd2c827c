"""Each equation of EA-HFA, against a worked example or its literal form."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.networks.ea_hfa.alignment import compute_alignment_loss, compute_temperature
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.ea_hfa.entropy_attention import (
    apply_entropy_attention,
    compute_entropy_map,
    compute_straight_through_mask,
    select_points,
)
from plantmodels.networks.ea_hfa.graph import GraphClassifier
from plantmodels.networks.ea_hfa.pan import aggregate_paths
from plantmodels.networks.ea_hfa.position import PositionEmbedding


def create_score_map(*distributions):
    """Return a score map of one row, with these class probabilities at its positions."""
    return torch.tensor(distributions).log().T[None, :, None, :]


def test_entropy_matches_worked_examples():
    entropy = compute_entropy_map(create_score_map((0.5, 0.5), (0.9, 0.1), (1.0, 1e-30)))

    assert entropy[0].tolist() == pytest.approx([math.log(2), 0.325083, 0], abs=1e-5)


def test_entropy_is_float32_for_bf16_scores():
    assert compute_entropy_map(torch.randn(1, 3, 2, 2).bfloat16()).dtype == torch.float32


@pytest.mark.parametrize(
    ("selection", "expected"), [("low-entropy", [1, 3, 4]), ("mean-entropy", [4, 0])]
)
def test_points_are_ordered_best_first(selection, expected):
    entropy = torch.tensor([[0.5, 0.1, 0.9, 0.1, 0.4]])

    assert select_points(entropy, len(expected), selection).tolist() == [expected]


def test_tied_points_are_ordered_by_index():
    assert select_points(torch.zeros(1, 3000), 50).tolist() == [list(range(50))]


def test_attention_returns_the_lowest_entropy_features_unchanged():
    features = torch.tensor([[[[1.0, 2.0, 3.0]], [[10.0, 20.0, 30.0]]]])
    scores = create_score_map((0.5, 0.5), (0.99, 0.01), (0.2, 0.8))

    points = apply_entropy_attention(features, scores, k=2, beta=1.0, selection="low-entropy")

    assert points.tolist() == [[[2, 20], [3, 30]]]


@given(st.integers(0, 999), st.integers(1, 6), st.floats(0.2, 4))
def test_mask_is_binary_and_has_the_gradient_of_equation_7(seed, k, beta):
    generator = torch.Generator().manual_seed(seed)
    entropy, grad_mask = torch.rand(2, 1, 7, generator=generator, dtype=torch.float64)
    entropy.requires_grad_()

    mask = compute_straight_through_mask(entropy, select_points(entropy, k), beta)
    mask.backward(grad_mask)

    assert sorted(mask[0].tolist()) == [0.0] * (7 - k) + [1.0] * k
    weights = torch.sigmoid(-beta * entropy.detach())
    total = weights.sum()
    grad_weights = k * (grad_mask / total - (grad_mask * weights).sum() / total**2)
    torch.testing.assert_close(entropy.grad, -beta * weights * (1 - weights) * grad_weights)


def test_alignment_loss_matches_a_worked_example():
    # At T = 2 the teacher is (0.75, 0.25), and the pooled student is (0.5, 0.5).
    score_maps = [create_score_map((0.8, 0.2), (0.2, 0.8)), create_score_map((0.9, 0.1))]

    loss = compute_alignment_loss(score_maps, temperature=torch.tensor(2.0))

    assert loss.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)))


def test_alignment_loss_trains_only_the_shallower_level():
    shallow = create_score_map((0.8, 0.2), (0.2, 0.8)).requires_grad_()
    deep = create_score_map((0.9, 0.1)).requires_grad_()

    compute_alignment_loss([shallow, deep], temperature=torch.tensor(2.0)).backward()

    assert deep.grad is None
    assert shallow.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("shape", "expected"), [("linear", 7.75), ("cosine", 8.68198), ("exponential", 5.62341)]
)
def test_temperature_follows_its_schedule(shape, expected):
    temperatures = compute_temperature(EAHFAConfig(t_shape=shape), torch.tensor([0, 0.25, 1]))

    assert temperatures.tolist() == pytest.approx([10, expected, 1])


def test_path_aggregation_matches_a_worked_example():
    levels = [torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), torch.tensor([[[[10.0]]]])]

    shallow, deep = aggregate_paths(levels)

    assert shallow.flatten().tolist() == [11, 12, 13, 14]
    assert deep.item() == 22.5


def test_position_embedding_concatenates_row_and_column():
    embedding = PositionEmbedding(width=4, grid_size=3)

    actual = embedding(torch.zeros(1, 4, 3, 3))[0, :, 2, 1]

    assert torch.equal(actual, torch.cat([embedding.rows[2], embedding.columns[1]]))


def test_graph_classifier_follows_algorithm_1():
    def apply_as_convolution(linear, nodes):
        return F.conv1d(nodes, linear.weight[..., None], linear.bias)

    torch.manual_seed(0)
    graph = GraphClassifier(width=8, point_count=200, num_classes=3).eval()
    graph.affinity_scale.data.fill_(0.7)
    points = torch.randn(1, 8, 200)

    nodes = graph.pool_points(points)
    q = apply_as_convolution(graph.query, nodes).mean(1)[0]
    k = apply_as_convolution(graph.key, nodes).mean(1)[0]
    adjacency = graph.prior + 0.7 * torch.tanh(q.outer(torch.ones(3)) - torch.ones(3).outer(k))
    aggregated = apply_as_convolution(graph.transform, nodes) @ adjacency
    expected = graph.head(graph.pool_nodes(graph.norm(aggregated))[..., 0])

    assert nodes.shape == (1, 8, 3)
    torch.testing.assert_close(graph(points.transpose(1, 2)), expected)
