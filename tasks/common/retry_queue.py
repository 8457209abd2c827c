"""A background queue for calls to a slow or unavailable service, so that training never blocks."""

import contextvars
import threading
import time
from collections.abc import Callable, Hashable

from tasks.common.retry import RETRY_DELAY_SECONDS

Operation = Callable[[], object]


class RetryQueue:
    """Run operations in order on a daemon thread, and retry each until it succeeds.

    Operations must be idempotent. The queue is in memory, and coalesces operations by key.

    Attributes:
        last_error: The exception of the latest attempt, or None if it succeeded.
    """

    def __init__(self) -> None:
        self.last_error: Exception | None = None
        self._pending: dict[Hashable, Operation] = {}
        self._condition = threading.Condition()
        self._is_running_operation = False
        self._is_closed = False
        # The copied context lets the operations' log records reach the flow run's log.
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._process_queue,), daemon=True).start()

    def put(self, key: Hashable, operation: Operation) -> None:
        """Enqueue `operation`, replacing a pending one with the same `key` to bound the backlog."""
        with self._condition:
            self._pending[key] = operation
            self._condition.notify_all()

    def wait_until_empty(self, timeout_seconds: float) -> bool:
        """Block until all operations have succeeded, and return whether they have.

        The timeout restarts whenever the backlog shrinks.
        """
        with self._condition:
            while self._count_unfinished():
                if not self._wait_for_progress(timeout_seconds):
                    return False
        return True

    def close(self) -> None:
        """Stop the thread after its current attempt, and discard the pending operations."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _count_unfinished(self) -> int:
        return len(self._pending) + int(self._is_running_operation)

    def _wait_for_progress(self, timeout_seconds: float) -> bool:
        initial_count = self._count_unfinished()
        return self._condition.wait_for(
            lambda: self._count_unfinished() < initial_count, timeout_seconds
        )

    def _process_queue(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending or self._is_closed)
                if self._is_closed:
                    return
                key = next(iter(self._pending))
                operation = self._pending.pop(key)
                self._is_running_operation = True
            try:
                operation()
                self.last_error = None
            except Exception as error:
                self.last_error = error
                time.sleep(RETRY_DELAY_SECONDS)
            with self._condition:
                if self.last_error is not None:
                    # Requeue at the end, so that a failing operation does not block the others.
                    self._pending.setdefault(key, operation)
                self._is_running_operation = False
                self._condition.notify_all()
