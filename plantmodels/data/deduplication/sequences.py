"""Detection of consecutive shots.

A leaf's shots are consecutive in capture order, so images are sorted into sequences by capture time
or by the numbers in their names. A group may hold several leaves, which does no harm; only a cut
inside one leaf's burst can leak.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from plantmodels.common.iterables import group_by
from plantmodels.data.manifest import ImageRecord

SECONDS_PER_STEP = 10  # a pause of this length counts as one skipped file number
MAX_PAUSE_STEPS = 3600 / SECONDS_PER_STEP
RANDOM_ID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{24,}")
TIME_SERIES = "/time"  # no file name prefix can equal it
MAX_NUMBER_COLLISIONS = 0.25  # fraction of a directory, above which it has its own counter

MIN_SHUFFLE_TEST_LENGTH = 30  # a shorter sequence is assumed to be in capture order
MIN_SHUFFLED_RATIO = 0.9  # of the color distance of adjacent images to that of distant ones

BURST_LAGS = range(4, 9)  # images this far apart mostly show different leaves of one session
MIN_BURST_SCORE = 0.62  # 0.5 if adjacent images are no more similar than those
MIN_COMPARISONS = 60
MAX_POOLED_LENGTH = 100  # shorter sequences are tested for bursts together
MIN_PAUSE_RATIO = 3  # of a pause between bursts to the median pause

MAX_CUT_LAG = 3  # images up to this far apart are compared across a cut
# A logistic curve over the logarithm of a cut's strength.
RISK_MIDPOINT = 1.45
RISK_SLOPE = 5
GAP_EXPONENT = 0.6  # below 1, since deleted shots leave small gaps inside a burst
MIN_BURST_RISK = 0.65
NO_BURST_RISK_FACTOR = 0.2  # for a sequence that shows no repeated shots

SortKey = tuple[float, ...]


class AdjacentPair(NamedTuple):
    """The indices of two images that are adjacent in a sequence."""

    dissimilarity: float  # the evidence for two different leaves; 1 is the sequence's median
    first: int
    second: int
    is_capture_order: bool  # False if the sequence's numbers appear to be random
    risk: float  # the estimated probability that both show one leaf
    is_burst: bool  # the sequence has repeated shots, and these two are probably such


class _ImageSequence(NamedTuple):
    indices: list[int]
    gaps: np.ndarray  # between adjacent images, in file numbers or in `SECONDS_PER_STEP`
    is_timed: bool


def find_adjacent_pairs(
    records: Sequence[ImageRecord], colors: np.ndarray
) -> Iterator[AdjacentPair]:
    """Yield each pair of adjacent images, one sequence after another, in capture order.

    `colors` has the color descriptor of each of `records`.
    """
    sequences = list(_build_sequences(records))
    outcomes_by_sequence = [_compare_lags(colors[sequence.indices]) for sequence in sequences]
    pooled_outcomes: dict[str, list[bool]] = defaultdict(list)  # by domain
    for sequence, outcomes in zip(sequences, outcomes_by_sequence, strict=True):
        if len(sequence.indices) < MAX_POOLED_LENGTH:
            pooled_outcomes[records[sequence.indices[0]].domain] += outcomes

    for sequence, outcomes in zip(sequences, outcomes_by_sequence, strict=True):
        if len(sequence.indices) < MAX_POOLED_LENGTH:
            outcomes = pooled_outcomes[records[sequence.indices[0]].domain]
        yield from _score_adjacent_pairs(sequence, colors[sequence.indices], outcomes)


def find_unordered_indices(
    records: Sequence[ImageRecord], adjacent_pairs: Iterable[AdjacentPair]
) -> list[int]:
    """Return the indices of the images with no leaf id, capture time or capture-order name."""
    ordered_indices = {
        index
        for pair in adjacent_pairs
        if pair.is_capture_order
        for index in (pair.first, pair.second)
    }
    return [
        index
        for index, record in enumerate(records)
        if index not in ordered_indices
        and not (record.leaf_ids or record.photo_sha256)
        and record.capture_time is None
    ]


def _score_adjacent_pairs(
    sequence: _ImageSequence, colors: np.ndarray, lag_outcomes: list[bool]
) -> Iterator[AdjacentPair]:
    """Yield the pairs of `sequence`. `lag_outcomes` are the results of `_compare_lags`."""
    indices, gaps, is_timed = sequence
    is_testable = len(lag_outcomes) >= MIN_COMPARISONS
    has_color_bursts = is_testable and bool(np.mean(lag_outcomes) >= MIN_BURST_SCORE)
    is_capture_order = is_timed or has_color_bursts or not _is_shuffled(colors)
    may_have_bursts = not is_testable or has_color_bursts or (is_timed and _has_pauses(gaps))

    cut_strengths = _compute_cut_strengths(gaps, colors)
    dissimilarities = cut_strengths / np.median(cut_strengths)
    risks = _estimate_risks(gaps, colors)
    if not may_have_bursts:
        risks *= NO_BURST_RISK_FACTOR
    for position, (first, second) in enumerate(pairwise(indices)):
        if is_timed and gaps[position] > MAX_PAUSE_STEPS:
            continue
        risk = float(risks[position])
        yield AdjacentPair(
            dissimilarity=float(dissimilarities[position]),
            first=first,
            second=second,
            is_capture_order=is_capture_order,
            risk=risk,
            is_burst=is_capture_order and risk >= MIN_BURST_RISK,
        )


def _build_sequences(records: Sequence[ImageRecord]) -> Iterator[_ImageSequence]:
    """Yield the images of each class, domain and file counter, if there are at least two."""
    sort_keys: dict[int, SortKey] = {}
    indices_by_series = defaultdict(list)
    for index, record in enumerate(records):
        series, sort_key = _parse_position(record)
        if sort_key:
            sort_keys[index] = sort_key
            indices_by_series[record.label, record.domain, series].append(index)

    for (_, _, series), series_indices in sorted(indices_by_series.items()):
        is_timed = series == TIME_SERIES
        if is_timed:
            partitions = [series_indices]
        else:
            partitions = _partition_by_counter(series_indices, records, sort_keys)
        for indices in partitions:
            indices.sort(key=lambda index: (sort_keys[index], records[index].sha256))
            gaps = [
                _compute_gap(sort_keys[first], sort_keys[second])
                for first, second in pairwise(indices)
            ]
            if gaps:
                yield _ImageSequence(indices, np.array(gaps), is_timed)


def _partition_by_counter(
    indices: list[int], records: Sequence[ImageRecord], sort_keys: Mapping[int, SortKey]
) -> list[list[int]]:
    """Partition `indices` so that directories that reuse file numbers are not interleaved."""

    def get_directory(index: int) -> tuple[str, str]:
        return records[index].origin, records[index].path.rpartition("/")[0]

    counters: list[tuple[set[SortKey], list[int]]] = []
    for _, directory_indices in sorted(group_by(indices, get_directory).items()):
        numbers = {sort_keys[index] for index in directory_indices}
        for used_numbers, counter_indices in counters:
            max_collisions = MAX_NUMBER_COLLISIONS * min(len(numbers), len(used_numbers))
            if len(numbers & used_numbers) <= max_collisions:
                used_numbers.update(numbers)
                counter_indices.extend(directory_indices)
                break
        else:
            counters.append((numbers, directory_indices))
    return [counter_indices for _, counter_indices in counters]


def _parse_position(record: ImageRecord) -> tuple[str, SortKey]:
    """Return the series of `record`, and its sort key there, which is empty if it has none."""
    if record.photo_sha256:  # a crop's photo has the position
        return "", ()
    name = RANDOM_ID_PATTERN.sub("", PurePosixPath(record.path).stem.casefold())
    numbers = tuple(float(digits) for digits in re.findall(r"[0-9]{1,15}", name))
    if record.capture_time is not None:
        return TIME_SERIES, (record.capture_time / SECONDS_PER_STEP, *numbers)
    prefix = re.split(r"[0-9]", name)[0].strip(" _-")
    return prefix, numbers


def _compute_gap(first: SortKey, second: SortKey) -> float:
    """Return the distance between the first elements that differ, or 0 if none does."""
    for first_number, second_number in zip(first, second, strict=False):
        if first_number != second_number:
            return abs(second_number - first_number)
    return 0.0


def _compute_color_distances(colors: np.ndarray, lag: int) -> np.ndarray:
    """Return the mean absolute difference between each descriptor and the one `lag` later."""
    return np.abs(colors[lag:] - colors[:-lag]).mean(axis=1)


def _is_shuffled(colors: np.ndarray) -> bool:
    """Return whether adjacent images are about as different as distant ones."""
    if len(colors) < MIN_SHUFFLE_TEST_LENGTH:
        return False
    lags = range(len(colors) // 4, len(colors) // 4 + 8)
    far_distances = np.concatenate([_compute_color_distances(colors, lag) for lag in lags])
    adjacent_distances = _compute_color_distances(colors, 1)
    return bool(np.median(adjacent_distances) > MIN_SHUFFLED_RATIO * np.median(far_distances))


def _compare_lags(colors: np.ndarray) -> list[bool]:
    """Return, per image and lag, whether the next image is closer than the one at that lag."""
    adjacent_distances = _compute_color_distances(colors, 1)
    outcomes = []
    for lag in BURST_LAGS:
        lag_distances = _compute_color_distances(colors, lag)
        outcomes += (adjacent_distances[: len(lag_distances)] < lag_distances).tolist()
    return outcomes


def _has_pauses(gaps: np.ndarray) -> bool:
    """Return whether capture times cluster: seconds apart, with regular longer pauses."""
    median_gap = np.median(gaps)
    return bool(median_gap <= 1 and np.quantile(gaps, 0.9) > MIN_PAUSE_RATIO * median_gap)


def _compute_cut_strengths(gaps: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the strength of each cut: its gap times the smallest color distance across it."""
    min_distances = np.full(len(gaps), np.inf)
    for lag in range(1, min(MAX_CUT_LAG, len(gaps)) + 1):
        distances = _compute_color_distances(colors, lag)
        for offset in range(lag):
            cuts = slice(offset, offset + len(distances))
            min_distances[cuts] = np.minimum(min_distances[cuts], distances)
    return (1 + min_distances) * np.maximum(gaps, 1)


def _estimate_risks(gaps: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return the probability that each cut is inside a burst.

    A cut is stronger where the images on either side resemble their other neighbors.
    """
    strengths = _compute_cut_strengths(gaps**GAP_EXPONENT, colors)
    distances = np.pad(1 + _compute_color_distances(colors, 1), 1, mode="reflect")
    contrast = 2 * np.median(distances) / (distances[:-2] + distances[2:])
    relative_strengths = strengths / np.median(strengths) * np.sqrt(contrast)
    return expit(-RISK_SLOPE * np.log(relative_strengths / RISK_MIDPOINT))
