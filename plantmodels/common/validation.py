"""Range checks for numeric settings. Each rejects NaN, and names the setting and its value."""

import math

from plantmodels.common.errors import PlantlabError


def validate_minimum(name: str, value: float, minimum: float) -> None:
    """Raise PlantlabError unless `value` is at least `minimum`."""
    if not value >= minimum:
        raise PlantlabError(f"{name} must be {minimum} or more, not {value}.")


def validate_positive(name: str, value: float) -> None:
    """Raise PlantlabError unless `value` is positive and finite."""
    if not 0 < value < math.inf:
        raise PlantlabError(f"{name} must be above 0 and finite, not {value}.")


def validate_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise PlantlabError unless `value` is from `minimum` to `maximum`, inclusive."""
    if not minimum <= value <= maximum:
        raise PlantlabError(f"{name} must be from {minimum} to {maximum}, not {value}.")
