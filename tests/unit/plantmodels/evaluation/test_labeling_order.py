"""The order in which unlabeled images are offered."""

import numpy as np

from plantmodels.evaluation import labeling_order
from plantmodels.evaluation.labeling_order import compute_margins, order_by_coverage


def create_clusters(sizes):
    """Return near-duplicate embeddings around orthogonal centers, and each one's cluster."""
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(0, 0.01, (len(clusters), 16))
    return np.eye(16)[clusters] + noise, clusters


def test_every_cluster_comes_before_any_near_duplicate():
    embeddings, clusters = create_clusters([3, 12, 6, 2])
    order = order_by_coverage(embeddings, np.zeros(len(clusters)))
    assert clusters[order[:4]].tolist() == [1, 2, 0, 3]
    assert sorted(order) == list(range(len(clusters)))


def test_uncertain_cluster_precedes_a_larger_certain_one():
    embeddings, clusters = create_clusters([10, 4, 4])
    order = order_by_coverage(embeddings, np.array([0.99, 0.1, 0.5])[clusters])
    assert clusters[order[:3]].tolist() == [1, 2, 0]


def test_images_beyond_the_limit_follow_by_margin(monkeypatch):
    monkeypatch.setattr(labeling_order, "MAX_COVERED_IMAGES", 2)
    embeddings, _ = create_clusters([1] * 5)
    assert order_by_coverage(embeddings, np.array([0.5, 0.4, 0.3, 0.1, 0.2]))[2:] == [3, 4, 2]


def test_identical_or_no_embeddings_have_an_order():
    assert sorted(order_by_coverage(np.ones((3, 4)), np.ones(3))) == [0, 1, 2]
    assert order_by_coverage(np.empty(0), np.empty(0)) == []


def test_margin_is_the_gap_between_the_top_two_classes():
    assert compute_margins(np.array([[0.25, 0.625, 0.125]])).tolist() == [0.375]
