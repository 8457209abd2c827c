import random
from collections import Counter
from itertools import combinations_with_replacement, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.data.manifest import SPLITS
from plantmodels.data.splitting.segments import (
    GroupChain,
    SplitTarget,
    get_cut_weight,
    segment_chain,
)


@given(st.integers(0, 999), st.integers(4, 7))
def test_segments_match_exhaustive_search(seed, group_count):
    rng = random.Random(seed)
    chain = GroupChain(
        sizes=[rng.randint(1, 8) for _ in range(group_count)],
        cut_risks=[rng.random() for _ in range(group_count)],
        split_risks=[{rng.choice(SPLITS): rng.random()} for _ in range(group_count)],
    )
    targets = {split: SplitTarget(rng.uniform(-2, 12), rng.uniform(0, 0.02)) for split in SPLITS}

    def compute_cost(splits):
        cost = sum(
            risk * get_cut_weight(*pair)
            for risk, pair in zip(chain.cut_risks[1:], pairwise(splits), strict=True)
        )
        sizes = Counter()
        for split, size, risks in zip(splits, chain.sizes, chain.split_risks, strict=True):
            sizes[split] += size
            cost += sum(risk * get_cut_weight(split, other) for other, risk in risks.items())
        for split, target in targets.items():
            cost += target.penalty * (sizes[split] - target.size) ** 2
        return cost

    candidates = combinations_with_replacement(SPLITS, group_count)
    expected = min((splits for splits in candidates if "gate" in splits), key=compute_cost)

    cost, splits = segment_chain(chain, SPLITS, targets, required_splits=["gate"])

    assert splits == list(expected)
    assert cost == pytest.approx(compute_cost(expected))
