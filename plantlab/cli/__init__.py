"""The `plantlab` command. Each subcommand imports its libraries only when it runs.

The docstring of a subcommand's function is its `--help` text.
"""

import atexit
import contextvars
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from plantlab import __version__
from plantlab.cli import (
    data,
    doctor,
    evaluation,
    export,
    inference,
    registry,
    review,
    services,
    training,
    versions,
)
from plantmodels.common.errors import DISK_FULL_MESSAGE, PlantlabError, is_disk_full
from plantmodels.common.memory import retain_small_blocks

logger = logging.getLogger(__name__)

PATH_ERRORS = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)

data_app = typer.Typer(help="Add, check and correct photos.", no_args_is_help=True)
data_app.add_typer(data.app)
data_app.add_typer(versions.app)

app = typer.Typer(
    help="Leaf photos in, a registered plant-disease model out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def print_version(is_requested: bool) -> None:
    """Handle `--version`."""
    if is_requested:
        print(f"plantlab {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a subcommand."""


app.command("init")(data.create_workspace)
for command_group in (training, inference, export, evaluation, review, registry, services, doctor):
    app.add_typer(command_group.app)
app.add_typer(data_app, name="data")


def run_cli(arguments: Sequence[str]) -> int:
    """Run `plantlab <arguments>` in this process, and return its exit code.

    An expected failure is logged as one line. Any other exception propagates.
    """
    try:
        # The copy keeps context variables that a command sets from reaching the next command.
        contextvars.copy_context().run(app, list(arguments), prog_name="plantlab")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            logger.error("%s", system_exit.code)
            return 1
        return system_exit.code or 0
    except PlantlabError as error:
        logger.error("%s", error)
        return 1
    except PATH_ERRORS as error:
        logger.error("%s cannot be used (%s).", error.filename, error.strerror)
        return 1
    except Exception as error:
        if not is_disk_full(error):
            raise
        logger.error(DISK_FULL_MESSAGE)
        return 1
    return 0


def main() -> None:
    """Configure this process, run the command in `sys.argv`, and exit."""
    exit_code = 1
    # Registered first, so that it runs after the libraries' exit handlers.
    atexit.register(lambda: _exit_without_finalization(exit_code))
    retain_small_blocks()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # class and file names may be in any script
    exit_code = run_cli(sys.argv[1:])
    sys.exit(exit_code)


def _exit_without_finalization(exit_code: int) -> None:
    """Exit without destroying the imported modules, which takes two seconds with torch."""
    sys.stdout.flush()
    os._exit(exit_code)
