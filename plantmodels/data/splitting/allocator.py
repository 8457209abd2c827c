"""Stratified allocation: each class and domain approaches the configured split fractions."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from plantmodels.data.config import SplitConfig
from plantmodels.data.deduplication.bursts import Stratum, get_stratum
from plantmodels.data.manifest import SPLITS, ImageRecord
from plantmodels.data.splitting.segments import GroupChain, SplitTarget, segment_chain

# The cost per squared image of distance from a target size, where a cut inside a burst costs 1.
SIZE_PENALTY = 0.0015
SMALL_CLASS_SIZE = 20  # below this, the cost rises steeply, so that training keeps its fraction


def count_strata(records: Iterable[ImageRecord]) -> Counter[Stratum]:
    """Count `records` by stratum, omitting removed images."""
    return Counter(get_stratum(record) for record in records if not record.removal_reason)


def get_main_stratum(group: Iterable[ImageRecord]) -> Stratum:
    """Return the most frequent stratum in `group`."""
    [(stratum, _)] = count_strata(group).most_common(1)
    return stratum


class StratifiedSplitAllocator:
    """Chooses splits for `new_groups`, tracking each split's size in each stratum."""

    def __init__(
        self,
        assigned_records: list[ImageRecord],
        new_groups: list[list[ImageRecord]],
        config: SplitConfig,
        splits: Sequence[str] = SPLITS,
    ) -> None:
        """Allocate to `splits` only, whose fractions keep their proportions."""
        self.seed = config.seed
        self.splits = splits
        total = 1 if splits == SPLITS else sum(config.fractions[split] for split in splits)
        self.fractions = {split: config.fractions[split] / total for split in splits}
        self.counts_by_split = {
            split: count_strata(record for record in assigned_records if record.split == split)
            for split in splits
        }
        new_counts = count_strata(record for group in new_groups for record in group)
        self.stratum_sizes = sum(self.counts_by_split.values(), new_counts)
        self.remaining_group_counts = Counter(
            stratum for group in new_groups for stratum in count_strata(group)
        )

    def allocate_group(self, group: list[ImageRecord], candidate_splits: Sequence[str]) -> str:
        """Return the least full of `candidate_splits`, and count `group` in it."""
        group_counts = count_strata(group)

        def compute_fill_ratio(split: str) -> float:
            """Return the size of `split` with half of `group` added, relative to its target."""
            split_counts = self.counts_by_split[split]
            weighted_fractions = (
                count * (split_counts[stratum] + count / 2) / self.stratum_sizes[stratum]
                for stratum, count in group_counts.items()
            )
            return sum(weighted_fractions) / self.fractions[split]

        # A small class first gets into every split, `train` first, and only then meets the ratios.
        main_stratum = get_main_stratum(group)
        empty_splits = self._list_empty_splits(main_stratum, candidate_splits)
        if empty_splits and self.remaining_group_counts[main_stratum] <= len(empty_splits):
            split = empty_splits[0]
        else:
            split = min(candidate_splits, key=compute_fill_ratio)
        self._record_group(group, split)
        return split

    def allocate_chain(
        self, groups: list[list[ImageRecord]], chain: GroupChain, stratum: Stratum
    ) -> list[str]:
        """Return the splits of `groups`, the last unassigned ones of `stratum`, and count them."""
        stratum_size = self.stratum_sizes[stratum]
        penalty = SIZE_PENALTY * max(1, SMALL_CLASS_SIZE / stratum_size) ** 3
        targets = {
            split: SplitTarget(
                size=fraction * stratum_size - self.counts_by_split[split][stratum],
                penalty=penalty / fraction,
            )
            for split, fraction in self.fractions.items()
        }
        required_splits = self._list_empty_splits(stratum, self.splits)[: len(groups)]

        rng = random.Random(f"{self.seed}{groups[0][0].sha256}")
        held_out_order = rng.sample(self.splits[1:], len(self.splits) - 1)
        orders = [["train", *held_out_order], [*held_out_order, "train"]]
        orders += [order[::-1] for order in orders]
        results = [segment_chain(chain, order, targets, required_splits) for order in orders]
        _, splits = min(results, key=lambda result: result[0])
        for group, split in zip(groups, splits, strict=True):
            self._record_group(group, split)
        return splits

    def _list_empty_splits(self, stratum: Stratum, splits: Sequence[str]) -> list[str]:
        return [split for split in splits if not self.counts_by_split[split][stratum]]

    def _record_group(self, group: list[ImageRecord], split: str) -> None:
        group_counts = count_strata(group)
        self.counts_by_split[split].update(group_counts)
        self.remaining_group_counts.subtract(group_counts.keys())
