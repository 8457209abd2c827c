"""Read the splits from an annotation table's 0/1 columns, such as fastai's `is_valid`."""

from plantmodels.data.labels.columns import Column, is_majority
from plantmodels.data.labels.directories import parse_split_name
from plantmodels.data.labels.headers import split_header


def find_split_flags(columns: list[Column]) -> list[Column]:
    """Return the 0/1 columns that are headed `is_` and a split, such as `is_train`.

    A bare `test` or `valid` may be a laboratory result or a check, so it does not count.
    """
    return [column for column in columns if _get_header_split(column) and _is_split_flag(column)]


def read_split_flags(flags: list[Column]) -> list[str]:
    """Return each row's split. A row with no flag set is `train`, or `test` beside `is_train`."""
    flags_by_split = {_get_header_split(column): column.flag_values for column in flags}
    splits = [
        split for split in ("test", "val", "train") if split in flags_by_split
    ]  # by precedence
    if "train" not in splits:
        default_split = "train"
    elif len(splits) == 1:
        default_split = "test"
    else:
        default_split = ""
    return [
        next((split for split in splits if flags_by_split[split][row_index]), default_split)
        for row_index in range(len(flags[0].cells))
    ]


def _get_header_split(column: Column) -> str:
    words = split_header(column.header)
    return parse_split_name(" ".join(words[1:])) if words[:1] == ("is",) else ""


def _is_split_flag(column: Column) -> bool:
    # Set on most rows, `is_valid` says that a row is correct.
    means_correct = split_header(column.header)[-1] == "valid" and is_majority(column.flag_values)
    return bool(column.values) and column.is_flag and not means_correct
