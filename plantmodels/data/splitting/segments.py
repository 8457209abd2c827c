"""Cut a sequence of groups into one contiguous segment per split.

A leaf leaks only where a cut between splits falls inside its burst. Contiguous segments need three
cuts, only one of them next to training, and each can move to a likely boundary between leaves.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

HELD_OUT_CUT_WEIGHT = 0.6  # of a cut between two held-out splits, relative to one next to training
EMPTY_PENALTY = 1e9


@dataclass(frozen=True)
class GroupChain:
    """Groups in capture order."""

    sizes: Sequence[int]
    cut_risks: Sequence[float]  # of a cut before each group
    # Per group, the risk that it shares a leaf with the images already in a split.
    split_risks: Sequence[Mapping[str, float]]


@dataclass(frozen=True)
class SplitTarget:
    """How many more images a split needs, and the cost of missing that number."""

    size: float  # images; negative if the split is already too large
    penalty: float  # per squared image of distance from `size`


def get_cut_weight(first_split: str, second_split: str) -> float:
    """Return the relative cost of a leak between two splits."""
    if first_split == second_split:
        return 0.0
    return 1.0 if "train" in (first_split, second_split) else HELD_OUT_CUT_WEIGHT


def segment_chain(
    chain: GroupChain,
    split_order: Sequence[str],
    targets: Mapping[str, SplitTarget],
    required_splits: Collection[str],
) -> tuple[float, list[str]]:
    """Return the least cost of segments in `split_order`, and the split of each group.

    The cost is the risk of the cuts plus the distance from `targets`, minimized by dynamic
    programming. A segment may be empty unless its split is in `required_splits`. `train` must be
    first or last in `split_order`.
    """
    boundaries = np.arange(len(chain.sizes) + 1)
    offsets = np.cumsum([0, *chain.sizes])
    cut_risks = np.array([0, *chain.cut_risks[1:], 0])
    # Rows are a segment's start, and columns its end.
    is_empty = boundaries[:, None] == boundaries
    is_reversed = boundaries[:, None] > boundaries
    costs = np.where(boundaries == 0, 0, np.inf)
    best_starts = []
    for split in split_order:
        link_costs = [
            sum(risk * get_cut_weight(split, other_split) for other_split, risk in risks.items())
            for risks in chain.split_risks
        ]
        cumulative_costs = np.cumsum([0, *link_costs])
        distances = offsets - offsets[:, None] - targets[split].size
        segment_costs = targets[split].penalty * distances**2
        segment_costs += cumulative_costs - cumulative_costs[:, None]
        # Each of the two segments at a cut pays its part of `get_cut_weight`.
        weight = 1 - HELD_OUT_CUT_WEIGHT / 2 if split == "train" else HELD_OUT_CUT_WEIGHT / 2
        empty_cost = EMPTY_PENALTY if split in required_splits else 0
        segment_costs += np.where(is_empty, empty_cost, weight * (cut_risks + cut_risks[:, None]))
        total_costs = np.where(is_reversed, np.inf, costs[:, None] + segment_costs)
        best_starts.append(total_costs.argmin(axis=0))
        costs = total_costs.min(axis=0)

    splits: list[str] = []
    end = len(chain.sizes)
    for split, starts in zip(reversed(split_order), reversed(best_starts), strict=True):
        splits[:0] = [split] * (end - starts[end])
        end = starts[end]
    return float(costs[-1]), splits
