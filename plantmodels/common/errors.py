"""Exceptions for expected failures, and helpers for their messages."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches

DISK_FULL_MESSAGE = (
    "The disk is full. No version is harmed; free some space, and run the command again."
)
# safetensors, SQLite and Ray propagate the system's error message, but not its errno.
DISK_FULL_PATTERNS = (
    os.strerror(errno.ENOSPC),
    os.strerror(errno.EDQUOT),
    os.strerror(errno.EFBIG),
    "database or disk is full",
    DISK_FULL_MESSAGE,
)


class PlantlabError(Exception):
    """A failure that the user can correct. It is shown without a traceback.

    The message names the cause, the rejected value and the remedy.
    """


class InfrastructureError(PlantlabError):
    """A failure that no training run caused, such as a full disk.

    It stops the flow, which stays resumable.
    """


class OutageTimeoutError(InfrastructureError):
    """A service stayed unavailable for the whole outage timeout, so a task retry would not help."""


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its chain of causes, reports a full disk."""
    while error is not None:
        message = str(error)
        if any(pattern in message for pattern in DISK_FULL_PATTERNS):
            return True
        error = error.__cause__ or error.__context__
    return False


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return the remedy for an unknown `value`: the closest of `choices`, or else all of them."""
    sorted_choices = sorted(choices)
    close_matches = get_close_matches(value.lower(), sorted_choices, n=1)
    if close_matches:
        return f"did you mean '{close_matches[0]}'?"
    return f"choose from {', '.join(sorted_choices)}."
