"""Turn an exception from a network's code into one message, with the line that caused it."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plantmodels.common.errors import PlantlabError, is_disk_full

MAX_CAUSE_LENGTH = 300
PACKAGE_DIRECTORY = Path(__file__).parents[1]


@contextmanager
def explain_errors(summary: str, remedy: str = "") -> Iterator[None]:
    """Raise an exception from the block as a `PlantlabError` that starts with `summary`."""
    try:
        yield
    except PlantlabError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH].rstrip(".")
        message = f"{summary}: {type(error).__name__}: {cause}{_format_location(error)}. {remedy}"
        raise PlantlabError(message.rstrip()) from error


def _format_location(error: Exception) -> str:
    """Describe the innermost frame of the user's code, or else of a library other than torch."""
    library_directories = [sysconfig.get_path(name) for name in ("purelib", "platlib")]
    user_frames = []
    library_frames = []
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        if not path.is_file() or path.is_relative_to(PACKAGE_DIRECTORY):
            continue
        library_directory = next(filter(path.is_relative_to, library_directories), None)
        if library_directory:
            if path.relative_to(library_directory).parts[0] != "torch":
                library_frames.append(frame)
        elif not path.is_relative_to(sysconfig.get_path("stdlib")):
            user_frames.append(frame)
    frames = user_frames or library_frames
    return f" ({frames[-1].filename}:{frames[-1].lineno}: `{frames[-1].line}`)" if frames else ""
