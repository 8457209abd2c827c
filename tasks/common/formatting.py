"""Format values, durations, errors and Markdown as text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from plantmodels.common.errors import DISK_FULL_MESSAGE, PlantlabError, is_disk_full

MAX_ERROR_LENGTH = 1000
CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f]")
ANSI_STYLE_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
URL_CREDENTIALS_PATTERN = re.compile(r"://[^/@\s]+@")
TABLE_CELL_END_PATTERN = re.compile(r"(?<!---) \|")  # not in the row under the header
MARKDOWN_SYNTAX_PATTERN = re.compile(r"([\\`*_\[\]<>|#])")


def remove_control_characters(text: str) -> str:
    """Replace control characters with spaces, so that a file name cannot inject escape codes."""
    return CONTROL_CHARACTER_PATTERN.sub(" ", text)


def format_error(error: Exception) -> str:
    """Describe `error` for a log or a stored record.

    Removes credentials from URLs, since a library's message may quote one with a password.
    """
    if is_disk_full(error):
        return DISK_FULL_MESSAGE
    text = str(error) if isinstance(error, PlantlabError) else f"{type(error).__name__}: {error}"
    return URL_CREDENTIALS_PATTERN.sub("://", text)[:MAX_ERROR_LENGTH]


def get_last_traceback_line(traceback_text: str) -> str:
    """Return the exception line of a traceback, without the class name of a `PlantlabError`."""
    last_line = ANSI_STYLE_PATTERN.sub("", traceback_text).strip().splitlines()[-1]
    return last_line.removeprefix(f"{PlantlabError.__module__}.{PlantlabError.__name__}: ")


def format_value(value: Any) -> str:
    """Format a hyperparameter value compactly, with a tuple as a comma-separated list."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)


def format_hyperparameters(hyperparameters: dict[str, Any]) -> str:
    """Format `hyperparameters` as space-separated `name=value` pairs."""
    return " ".join(f"{name}={format_value(value)}" for name, value in hyperparameters.items())


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which there are at least two."""
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown renders it literally, also in a table cell."""
    return MARKDOWN_SYNTAX_PATTERN.sub(r"\\\1", remove_control_characters(text))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table. The cells must already be valid Markdown."""
    separator = [":---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *rows))


def pad_table_cells(markdown: str) -> str:
    """Return `markdown` with a space after each table cell, since MLflow adds no padding."""
    return TABLE_CELL_END_PATTERN.sub("&emsp; |", markdown)
