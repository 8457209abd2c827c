"""The classifier heads of EA-HFA, from points (B, N, C) to logits (B, classes)."""

import torch
from torch import Tensor, nn

POINTS_PER_NODE = 64
DROPOUT_RATE = 0.1


class GraphClassifier(nn.Module):
    """Algorithm 1. Its 1x1 convolutions are linear layers here."""

    def __init__(self, width: int, point_count: int, num_classes: int) -> None:
        super().__init__()
        node_count = max(1, point_count // POINTS_PER_NODE)
        self.pool_points = nn.Linear(point_count, node_count)
        self.query = nn.Linear(width, width // 4)
        self.key = nn.Linear(width, width // 4)
        noise = 0.01 * torch.randn(node_count, node_count)
        self.prior = nn.Parameter(torch.eye(node_count) + noise)
        self.affinity_scale = nn.Parameter(torch.zeros(()))  # alpha in Algorithm 1
        self.transform = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.pool_nodes = nn.Linear(node_count, 1)
        self.dropout = nn.Dropout(DROPOUT_RATE)
        self.head = nn.Linear(width, num_classes)
        # Both poolings start near a mean: random signs would cancel the pretrained features.
        for pool in (self.pool_points, self.pool_nodes):
            nn.init.uniform_(pool.weight, 0.5 / pool.in_features, 1.5 / pool.in_features)
            nn.init.zeros_(pool.bias)

    def compute_adjacency(self, nodes: Tensor) -> Tensor:
        """Return step 2's A = A_prior + alpha * tanh(q 1' - 1 k'), (B, N, N)."""
        q = self.query(nodes).mean(dim=2)
        k = self.key(nodes).mean(dim=2)
        return self.prior + self.affinity_scale * torch.tanh(q[:, :, None] - k[:, None, :])

    def forward(self, points: Tensor) -> Tensor:
        nodes = self.pool_points(points.transpose(1, 2)).transpose(1, 2)
        transformed = self.transform(nodes).transpose(1, 2)  # (B, C, N)
        aggregated = transformed @ self.compute_adjacency(nodes)
        pooled = self.pool_nodes(self.norm(aggregated)).squeeze(2)
        return self.head(self.dropout(pooled))


def create_linear_classifier(width: int, point_count: int, num_classes: int) -> nn.Module:
    """Create the "w/o GCN" ablation of Table 9: one fully connected layer over all points."""
    return nn.Sequential(
        nn.Flatten(), nn.Dropout(DROPOUT_RATE), nn.Linear(point_count * width, num_classes)
    )
