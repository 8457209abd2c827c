"""Terminal output: progress displays on standard error, tables and CSV on standard output."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from tasks.common.formatting import remove_control_characters
from tasks.common.logs import is_in_flow_run, send_to_flow_run

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
UNFOLDED_WIDTH = 1000  # characters
TEXT_OPTIONS: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}

# Rich looks up `sys.stderr` at each write, so the console follows a redirection.
stderr_console = Console(stderr=True, soft_wrap=True, **TEXT_OPTIONS)
# A flow's one progress bar. Standard output is not redirected above it, since it may be a pipe.
progress_display = Progress(
    BarColumn(bar_width=15),
    TextColumn("{task.fields[time]}", markup=False),
    TextColumn(
        "{task.description}",
        markup=False,
        table_column=Column(no_wrap=True, overflow="ellipsis", ratio=1),
    ),
    console=stderr_console,
    transient=True,
    expand=True,
    redirect_stdout=False,
    disable=not stderr_console.is_terminal,
)


def print_lines(lines: Sequence[str]) -> None:
    """Print `lines` on standard output, and add them to the log of any active flow run."""
    with _hide_progress_display():
        print(*map(remove_control_characters, lines), sep="\n", flush=True)
    send_to_flow_run(lines)


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    title: str = "",
    fold_redirected: bool = True,
) -> None:
    """Print `rows` as an aligned table on standard output, and log it to any active flow run.

    Without `fold_redirected`, a row stays on one line if the output is a file or a pipe.
    """
    columns = [Column(name, overflow="fold") for name in header]
    table = Table(
        *columns,
        title=remove_control_characters(title),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for row in rows:
        table.add_row(*map(remove_control_characters, row))
    console = Console(**TEXT_OPTIONS)
    if not (fold_redirected or console.is_terminal):
        console.width = UNFOLDED_WIDTH
    with _hide_progress_display():
        console.print(table)
    if is_in_flow_run():
        buffer = io.StringIO()
        Console(file=buffer, width=UNFOLDED_WIDTH, color_system=None, **TEXT_OPTIONS).print(table)
        send_to_flow_run(buffer.getvalue().splitlines())


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `header` and `rows` to `file` as CSV, escaping spreadsheet formulas."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_escape_formula, header))
    for row in rows:
        writer.writerow(map(_escape_formula, row))


@contextmanager
def _hide_progress_display() -> Iterator[None]:
    """Erase the progress bar during the block, which writes to the same terminal."""
    is_displayed = progress_display.live.is_started
    if is_displayed:
        progress_display.stop()
    try:
        yield
    finally:
        if is_displayed:
            progress_display.start()


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
