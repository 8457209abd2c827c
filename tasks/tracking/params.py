"""Format hyperparameters as MLflow parameters, which are text, so that they sort and plot.

MLflow's parallel-coordinates chart silently drops runs from an axis that mixes numbers and text,
or that has more than `MAX_TEXT_VALUES` distinct texts.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tasks.config.search_space import Range, get_boundary_values

# MLflow sorts parameters as text, so those that span magnitudes get leading zeros.
INTEGER_DIGITS = {"k_total": 4, "t_start": 2, "t_end": 2}
MAX_TEXT_VALUES = 29


def format_params(values: dict[str, Any]) -> dict[str, str]:
    """Return `values` as text that sorts in numeric order."""
    if _is_point_counts(values.get("k")):
        values = values | {"k_total": sum(values["k"])}
    return {
        name: _format_value(value, INTEGER_DIGITS.get(name, 1)) for name, value in values.items()
    }


@dataclass(frozen=True)
class ChartAxis:
    """The parameter that plots every value of one searched hyperparameter."""

    hyperparameter: str
    options: Range | tuple[Any, ...]
    first_trial_value: Any  # it may lie outside `options`

    @property
    def param_name(self) -> str:
        if self._is_k_total():
            return "k_total"
        return self.hyperparameter if self._is_plottable() else f"{self.hyperparameter}_axis"

    def format_extra_params(self, value: Any) -> dict[str, str]:
        """Return the parameter that a trial with `value` needs beyond those of `format_params`.

        It is all text (`=16`, `=None`) if the chart can list the choices. Otherwise it is all
        numbers: a choice's 1-based index or a range's value, and 0 for anything else.
        """
        if self._is_k_total() or self._is_plottable():
            return {}
        text = _format_value(value)
        if isinstance(self.options, Range):
            text = text if _is_number(text) else "0"
        elif len(self._format_options()) <= MAX_TEXT_VALUES:
            text = f"={text}"
        else:
            text = str(self.options.index(value) + 1 if value in self.options else 0)
        return {self.param_name: text}

    def _is_k_total(self) -> bool:
        return self.hyperparameter == "k" and _is_point_counts(self.first_trial_value)

    def _format_options(self) -> set[str]:
        return set(map(_format_value, (*get_boundary_values(self.options), self.first_trial_value)))

    def _is_plottable(self) -> bool:
        texts = self._format_options()
        number_count = sum(map(_is_number, texts))
        return number_count == len(texts) or (not number_count and len(texts) <= MAX_TEXT_VALUES)


def _is_point_counts(k: Any) -> bool:
    """Return whether `k` is like EA-HFA's. A custom network may have a `k` of another type."""
    return isinstance(k, tuple | list) and all(isinstance(count, int) for count in k)


def _format_value(value: Any, integer_digits: int = 1) -> str:
    if isinstance(value, tuple | list):
        text = ",".join(map(str, value))
        return text if len(value) > 1 else f"[{text}]"  # a bare `1` would be read as a number
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    integer, point, fraction = np.format_float_positional(value, trim="-").partition(".")
    return integer.zfill(integer_digits) + point + fraction


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
