"""Poll for a condition that another process or thread makes true."""

import time


def wait_until(predicate, timeout_seconds=300, interval_seconds=0.1, describe_failure=None):
    """Call `predicate` until its result is truthy, and return that result.

    On timeout, the assertion message includes the result of `describe_failure()`.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = predicate()
        if result:
            return result
        if time.monotonic() > deadline:
            details = describe_failure() if describe_failure else ""
            raise AssertionError(f"Timed out after timeout_seconds={timeout_seconds}.\n{details}")
        time.sleep(interval_seconds)
