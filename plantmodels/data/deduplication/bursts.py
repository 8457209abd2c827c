"""Detection of bursts: sets of images that probably show one leaf."""

from collections import Counter
from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from plantmodels.data.labels.leaf_ids import is_copy_id, strip_scope
from plantmodels.data.manifest import SPLITS, ImageRecord

MAX_BURST_SIZE = 12  # distinct shots; copies of one shot count once, and crops not at all
MAX_EXCLUDED_FRACTION = 0.75  # of a class's unreserved images
IndexPair = tuple[int, int]
Stratum = tuple[str, str]  # a class and a domain


def get_stratum(record: ImageRecord) -> Stratum:
    """Return the key by which splits are stratified."""
    return record.label, record.domain


def has_disjoint_leaf_ids(
    first_records: Iterable[ImageRecord], second_records: Iterable[ImageRecord]
) -> bool:
    """Return whether both sides have leaf ids, and no value is on both.

    Equal values from two annotation files are no proof of one leaf, but do not rule it out.
    """

    def collect_values(records: Iterable[ImageRecord]) -> set[str]:
        return {
            strip_scope(leaf_id)
            for record in records
            for leaf_id in record.leaf_ids
            if not is_copy_id(leaf_id)
        }

    first_values = collect_values(first_records)
    second_values = collect_values(second_records)
    return bool(first_values and second_values) and first_values.isdisjoint(second_values)


def merge_burst_candidates(
    records: Sequence[ImageRecord],
    bursts: DisjointSet,
    candidates: Iterable[IndexPair],
    is_reserved: Sequence[bool],
) -> list[IndexPair]:
    """Merge `candidates` into `bursts` in the order given, and return the accepted pairs.

    `bursts` starts with the duplicates and leaf ids. `is_reserved` is true for the images that the
    user holds out; a burst without any is called free, and only those can be trained on. A pair is
    rejected if it joins two leaf ids, exceeds `MAX_BURST_SIZE`, or leaves its class too few free
    images or bursts to fill the splits.
    """

    def list_free_strata(burst: set[int]) -> list[Stratum]:
        """Return the stratum of each image in `burst`, or nothing if it is not free."""
        if any(is_reserved[index] for index in burst):
            return []
        return [get_stratum(records[index]) for index in burst]

    def count_shots(burst: set[int]) -> int:
        return len(
            {
                records[index].duplicate_cluster_id
                for index in burst
                if not records[index].photo_sha256
            }
        )

    unreserved_counts = Counter(
        get_stratum(record) for index, record in enumerate(records) if not is_reserved[index]
    )
    free_image_counts: Counter[Stratum] = Counter()
    free_burst_counts: Counter[Stratum] = Counter()
    for burst in bursts.subsets():
        strata = list_free_strata(burst)
        free_image_counts.update(strata)
        free_burst_counts.update(set(strata))

    accepted_pairs = []
    for first, second in candidates:
        if bursts.connected(first, second):
            continue
        first_burst = bursts.subset(first)
        second_burst = bursts.subset(second)
        if count_shots(first_burst) + count_shots(second_burst) > MAX_BURST_SIZE:
            continue
        if has_disjoint_leaf_ids(
            (records[index] for index in first_burst), (records[index] for index in second_burst)
        ):
            continue

        first_strata = list_free_strata(first_burst)
        second_strata = list_free_strata(second_burst)
        if first_strata and second_strata:
            lost_image_counts: Counter[Stratum] = Counter()
            strata_losing_burst = set(first_strata) & set(second_strata)
        else:
            lost_image_counts = Counter(first_strata + second_strata)
            strata_losing_burst = set(lost_image_counts)
        has_too_few_bursts = any(
            free_burst_counts[stratum] <= len(SPLITS) for stratum in strata_losing_burst
        )
        has_too_few_images = any(
            free_image_counts[stratum] - lost_count
            < (1 - MAX_EXCLUDED_FRACTION) * unreserved_counts[stratum]
            for stratum, lost_count in lost_image_counts.items()
        )
        if has_too_few_bursts or has_too_few_images:
            continue

        free_image_counts.subtract(lost_image_counts)
        free_burst_counts.subtract(strata_losing_burst)
        bursts.merge(first, second)
        accepted_pairs.append((first, second))
    return accepted_pairs
