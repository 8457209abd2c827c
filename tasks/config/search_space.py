"""The search space of a hyperparameter sweep."""

from dataclasses import dataclass
from typing import Any

from plantmodels.common.errors import PlantlabError


@dataclass(frozen=True)
class Range:
    """A numeric interval, sampled uniformly, or log-uniformly if `log` is set."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise PlantlabError(f"low must be below high, but they are {self.low} and {self.high}.")
        if self.log and self.low <= 0:
            raise PlantlabError(f"a log range must start above 0, but low is {self.low}.")


Domain = Range | tuple[Any, ...]  # the values of one hyperparameter: an interval, or choices
SearchSpace = dict[str, Domain]


def get_boundary_values(domain: Domain) -> tuple[Any, ...]:
    """Return the values whose validity implies that of all: a range's ends, or every choice."""
    return (domain.low, domain.high) if isinstance(domain, Range) else domain


def is_within_space(values: dict[str, Any], space: SearchSpace) -> bool:
    """Return whether `values` has a value from each domain of `space`."""
    return all(name in values and _is_within_domain(values[name], space[name]) for name in space)


def _is_within_domain(value: Any, domain: Domain) -> bool:
    if isinstance(domain, Range):
        return value is not None and domain.low <= value <= domain.high
    return value in domain
