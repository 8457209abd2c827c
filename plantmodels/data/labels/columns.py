"""The columns of an annotation table, and their lookup by header or position."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.data.labels.directories import parse_split_name
from plantmodels.data.labels.headers import Role, get_role, is_metadata_header, is_row_index_header
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import has_image_suffix

MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
INTEGER_PATTERN = re.compile(r"\d+(\.0)?")
TRUE_FLAGS = {"1", "1.0", "1,0", "true", "yes", "x"}
FLAG_VALUES = {*TRUE_FLAGS, "0", "0.0", "0,0", "false", "no"}
MAX_DISPLAYED_COLUMNS = 12
MAX_SPLIT_SPELLINGS = 20


@dataclass(frozen=True, eq=False)
class Column:
    """One column of an annotation table: its header and its data cells."""

    index: int
    header: str  # empty if the table has none
    cells: Sequence[str]

    @property
    def name(self) -> str:
        """The header, or else the 1-based position, which options accept too."""
        return self.header or str(self.index + 1)

    @cached_property
    def role(self) -> Role | None:
        """The header's role. Under any other header, split names make a split column."""
        return get_role(self.header) or ("split" if self._has_split_names() else None)

    def _has_split_names(self) -> bool:
        if self.distinct_count > MAX_SPLIT_SPELLINGS:
            return False
        splits = {value: parse_split_name(value) for value in self.distinct_values}
        return len(set(splits.values()) - {""}) > 1 and is_majority(map(splits.get, self.values))

    @property
    def is_unassigned(self) -> bool:
        """Whether the column has no role and is not metadata, such as a date."""
        return not self.role and not is_metadata_header(self.header)

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not missing values."""
        return [cell for cell in self.cells if cell.lower() not in MISSING_VALUES]

    @cached_property
    def distinct_values(self) -> set[str]:
        """The set of `values`."""
        return set(self.values)

    @property
    def distinct_count(self) -> int:
        """The number of distinct `values`."""
        return len(self.distinct_values)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most values are integers."""
        return is_majority(map(INTEGER_PATTERN.fullmatch, self.values))

    @cached_property
    def has_image_suffixes(self) -> bool:
        """Whether most distinct values end in an image suffix."""
        return is_majority(map(has_image_suffix, self.distinct_values))

    @cached_property
    def is_flag(self) -> bool:
        """Whether every value is boolean, such as `0`, `1`, `yes` or `x`."""
        return all(value.lower() in FLAG_VALUES for value in self.distinct_values)

    @cached_property
    def flag_values(self) -> list[bool]:
        """Each cell as a boolean."""
        return [cell.lower() in TRUE_FLAGS for cell in self.cells]

    @cached_property
    def is_unique(self) -> bool:
        """Whether no value repeats."""
        return self.distinct_count == len(self.values)

    @property
    def is_row_index(self) -> bool:
        """Whether the column holds the row numbers of pandas, R or a spreadsheet."""
        return is_row_index_header(self.header) and self.is_numeric and self.is_unique

    def get_value(self, row_index: int) -> str:
        """Return the cell, or an empty string for a placeholder such as `n/a`."""
        cell = self.cells[row_index]
        return "" if cell.lower() in MISSING_VALUES else cell


def is_majority(conditions: Iterable[object]) -> bool:
    """Return whether more than half of `conditions` are truthy."""
    results = list(map(bool, conditions))
    return 2 * sum(results) > len(results)


def format_column_names(columns: Sequence[Column], separator: str = ", ") -> str:
    """Quote and join the names of the first `MAX_DISPLAYED_COLUMNS` of `columns`."""
    names = [f"'{column.name}'" for column in columns[:MAX_DISPLAYED_COLUMNS]]
    if len(columns) > MAX_DISPLAYED_COLUMNS:
        names.append("...")
    return separator.join(names)


def find_named_columns(columns: Sequence[Column], requested: str) -> list[Column]:
    """Return the columns whose header, or else whose 1-based position, is `requested`."""
    key = normalize_name(requested)
    return (
        [column for column in columns if column.header == requested]
        or [column for column in columns if column.header and normalize_name(column.header) == key]
        or [column for column in columns if str(column.index + 1) == requested.strip()]
    )


def select_named_columns(
    table_name: str, columns: Sequence[Column], requested: str
) -> list[Column]:
    """Return the column named `requested`, or those in a comma-separated list of names."""
    selected = []
    names = [requested] if find_named_columns(columns, requested) else requested.split(",")
    for name in names:
        matches = find_named_columns(columns, name)
        if not matches:
            options = [column.name for column in columns if column.values]
            hint = format_suggestion(name, options) if options else "add it, and fill it in."
            raise PlantlabError(f"{table_name} has no column '{name}'; {hint}")
        if len(matches) > 1:
            raise PlantlabError(
                f"{table_name} has {len(matches)} columns named '{name}'; rename all but one."
            )
        selected += matches
    return selected
