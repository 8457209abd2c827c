"""Order the values of the `severity` column into grades."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.placeholders import is_placeholder
from plantmodels.data.manifest import ImageRecord, Manifest

logger = logging.getLogger(__name__)

SEVERITY_COLUMN = "severity"
MAX_GRADE_COUNT = 101  # whole percentages
MIN_IMAGE_COUNTS = {"train": 20, "val": 5}  # with a grade
UNGRADED = -1  # in place of a grade index
# Ascending, in the form that `normalize_name` gives.
GRADE_WORDS = (
    ("none", "no", "nil", "healthy", "absent"),
    ("trace", "verylow", "verymild", "veryslight", "minimal"),
    ("low", "mild", "slight", "light", "minor"),
    ("moderate", "medium", "mid", "intermediate"),
    ("high", "severe", "heavy", "serious", "major"),
    ("veryhigh", "verysevere", "veryheavy", "extreme", "critical"),
    ("dead",),
)
WORD_RANKS = {word: rank for rank, words in enumerate(GRADE_WORDS) for word in words}
# The first number of `2`, `grade-2`, `2,5`, `5-10%` or `>15%`, with the text before it.
NUMBER_PATTERN = re.compile(
    r"(?P<prefix>\D*?)(?P<number>(\d+([.,]\d+)?|(?<![a-z])[.,]\d+)(e[-+]?\d+)?)"
    r"(?P<range>[\s%]*(-|\u2013|to)\s*\d)?(?P<suffix>.*)"
)
NEGATIVE_PREFIX_PATTERN = re.compile(r"(^|[^a-z])[-\u2212]$")
BELOW_PATTERN = re.compile(r"[<≤]|\b(under|below|less|up to)\b")
ABOVE_PATTERN = re.compile(r"[>≥+]|\b(over|above|more|greater)\b")


class _Rank(NamedTuple):
    is_word: bool
    value: float
    offset: int = 0  # orders `<5`, `5`, `5-10` and `>5`


def select_trainable_grades(manifest: Manifest, should_log: bool = False) -> list[str]:
    """Return the grades of `manifest`, or an empty list if they cannot train a severity output."""
    if SEVERITY_COLUMN not in manifest.column_names:
        return []
    try:
        grades = list_severity_grades(manifest.records)
        _validate_image_counts(manifest, grades)
    except PlantlabError as error:
        if should_log:
            logger.warning("The model gets no severity output, since %s.", error)
        return []
    if should_log:
        logger.info("The severity grades are, ascending: %s.", ", ".join(grades))
    return grades


def list_severity_grades(records: Iterable[ImageRecord]) -> list[str]:
    """Return the distinct grades of `records`, ascending. Synonyms are one grade.

    Raises:
        PlantlabError: The values have no evident order, or are too many.
    """
    values = sorted({record.get_column(SEVERITY_COLUMN) for record in records})
    grades_by_rank: dict[_Rank, str] = {}
    for value in values:
        rank = _parse_rank(value)
        if rank:
            grades_by_rank.setdefault(rank, value)
        elif not is_placeholder(value) and value != "-1":
            raise PlantlabError(
                f"the {SEVERITY_COLUMN} '{value}' is neither a number nor a word such as mild or "
                "severe; begin each value with its rank, as in '2 spreading'"
            )
    grades = [grades_by_rank[rank] for rank in sorted(grades_by_rank)]
    # `none` is below every number, but `mild` could be anywhere among them.
    words = [grades_by_rank[rank] for rank in grades_by_rank if rank.is_word and rank.value]
    if words and not all(rank.is_word or not rank.value for rank in grades_by_rank):
        raise PlantlabError(f"{SEVERITY_COLUMN} has numbers and words ('{words[0]}'); use one kind")
    if len(grades) > MAX_GRADE_COUNT:
        raise PlantlabError(
            f"{SEVERITY_COLUMN} has {len(grades)} values, and the limit is {MAX_GRADE_COUNT}; "
            "round them"
        )
    return grades


def find_grade_indices(values: Iterable[str], grades: Sequence[str]) -> np.ndarray:
    """Return the index of the nearest of `grades` to each of `values`, or `UNGRADED`."""
    return np.array([_find_grade_index(value, tuple(grades)) for value in values], dtype=np.int64)


def _validate_image_counts(manifest: Manifest, grades: list[str]) -> None:
    if len(grades) < 2:
        raise PlantlabError(f"the column {SEVERITY_COLUMN} has fewer than two grades")
    for split, min_count in MIN_IMAGE_COUNTS.items():
        values = (record.get_column(SEVERITY_COLUMN) for record in manifest.get_split(split))
        image_count = (find_grade_indices(values, grades) != UNGRADED).sum()
        if image_count < min_count:
            raise PlantlabError(
                f"{image_count} photos in the {split} split have a {SEVERITY_COLUMN}, and it "
                f"needs {min_count}; grade more"
            )


@lru_cache(maxsize=4096)
def _find_grade_index(value: str, grades: tuple[str, ...]) -> int:
    rank = _parse_rank(value)
    if rank is None:
        return UNGRADED
    grade_ranks = list(map(_parse_rank, grades))
    has_words = any(other and other.is_word for other in grade_ranks)
    if rank.value and rank.is_word != has_words:
        return UNGRADED
    distances = [
        (abs(other.value - rank.value), abs(other.offset - rank.offset), index)
        for index, other in enumerate(grade_ranks)
        if other
    ]
    return min(distances)[-1] if distances else UNGRADED


def _parse_rank(value: str) -> _Rank | None:
    """Return the position of `value` on its scale. The lowest word is the number 0."""
    word_rank = WORD_RANKS.get(normalize_name(value))
    if word_rank is not None:
        return _Rank(is_word=word_rank > 0, value=word_rank)
    match = NUMBER_PATTERN.match(value.lower())
    if not match or is_placeholder(value) or NEGATIVE_PREFIX_PATTERN.search(match["prefix"]):
        return None
    qualifier = f"{match['prefix']} {match['suffix']}"
    offset = int(bool(match["range"]))
    if BELOW_PATTERN.search(qualifier):
        offset = -1
    elif ABOVE_PATTERN.search(qualifier):
        offset = 2
    return _Rank(False, float(match["number"].replace(",", ".")), offset)
