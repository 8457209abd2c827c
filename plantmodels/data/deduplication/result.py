"""The result of grouping."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plantmodels.data.manifest import ImageRecord


class SequenceLink(NamedTuple):
    """Two images that are adjacent in capture order."""

    first_hash: str
    second_hash: str
    risk: float  # the estimated probability that both show one leaf


@dataclass(frozen=True)
class GroupingResult:
    """The groups, and the finer evidence that splitting needs. Images are keyed by SHA-256."""

    groups: list[list[ImageRecord]]
    # Images with one burst id probably show one leaf. An image without an entry is in no burst.
    burst_ids: Mapping[str, int] = field(default_factory=dict)
    links: Sequence[SequenceLink] = ()
    # `val` or `test`, for the images that the user holds out.
    reservations: Mapping[str, str] = field(default_factory=dict)
