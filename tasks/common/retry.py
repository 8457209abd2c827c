"""Retry an operation during a service outage."""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

OUTAGE_TIMEOUT_SECONDS = 600  # after this, a flow stops and can be resumed later
RETRY_DELAY_SECONDS = 2


def retry_until_timeout(
    operation: Callable[[], Result],
    is_retryable: Callable[[Exception], bool],
    timeout_seconds: float,
) -> Result:
    """Call `operation` until it succeeds, and return its result.

    Re-raises the exception if `is_retryable` rejects it or `timeout_seconds` has elapsed.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return operation()
        except Exception as error:
            if not is_retryable(error) or time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_DELAY_SECONDS)
