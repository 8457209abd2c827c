"""A report table, and its serialization as CSV and LaTeX."""

import io
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import pandas as pd

from plantmodels.evaluation.metrics import compute_mean_and_std
from tasks.common.console import write_csv
from tasks.common.formatting import remove_control_characters

GREEK_LETTERS = "αβγδεζηθκμπρστφχψω"
# pandas does not escape these characters, and pdfLaTeX rejects or misprints them.
LATEX_REPLACEMENTS = {
    "±": r"$\pm$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "|": r"$\vert$",
    "<": "$<$",
    ">": "$>$",
    "λ": r"$\lambda$",  # Unicode spells it LAMDA
} | {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in GREEK_LETTERS}


@dataclass(frozen=True)
class NumericCell:
    """A number with an optional standard deviation. NaN is displayed as an empty cell."""

    value: float
    std: float | None = None
    format_spec: str = ".2f"

    @classmethod
    def from_fractions(cls, fractions: Iterable[float], format_spec: str = ".2f") -> Self:
        """Return the mean and standard deviation of `fractions`, in percent."""
        mean, std = compute_mean_and_std([100 * fraction for fraction in fractions])
        return cls(mean, std, format_spec)

    @classmethod
    def from_count(cls, count: float) -> Self:
        """Return a cell that is displayed without decimals."""
        return cls(count, format_spec=".0f")

    def __str__(self) -> str:
        if math.isnan(self.value):
            return ""
        text = format(self.value, self.format_spec)
        if self.std is not None:
            text += f" ± {self.std:{self.format_spec}}"
        return text


Cell = str | NumericCell


@dataclass(frozen=True)
class Table:
    """A titled table. `name` is the stem of its file names."""

    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""

    def to_csv(self) -> str:
        """Return CSV in which standard deviations have their own `<title> sd` columns."""
        header = []
        columns: list[list[str | float]] = []
        for title, cells in zip(self.header, zip(*self.rows, strict=True), strict=True):
            header.append(title)
            columns.append(
                [
                    _round_for_csv(cell.value) if isinstance(cell, NumericCell) else cell
                    for cell in cells
                ]
            )
            stds = [cell.std if isinstance(cell, NumericCell) else None for cell in cells]
            if any(std is not None for std in stds):
                header.append(f"{title} sd")
                columns.append([_round_for_csv(std) for std in stds])
        buffer = io.StringIO()
        write_csv(buffer, header, zip(*columns, strict=True))
        return buffer.getvalue()

    def to_latex(self) -> str:
        """Return a booktabs `tabular` environment."""
        header = [remove_control_characters(title) for title in self.header]
        rows = [[remove_control_characters(str(cell)) for cell in row] for row in self.rows]
        column_format = "l" + "r" * (len(header) - 1)
        latex = pd.DataFrame(rows, columns=header).to_latex(
            index=False, escape=True, column_format=column_format
        )
        latex = latex.translate(str.maketrans(LATEX_REPLACEMENTS))
        # LaTeX would parse a row's leading `[` or `*` as an option of the preceding `\\`.
        return re.sub(r"(?m)^(?=[\[*])", "{}", latex)


def _round_for_csv(value: float | None) -> str | float:
    if value is None or math.isnan(value):
        return ""
    return float(f"{value:.6g}")
