"""Track a flow's overall progress, as a bar on a terminal and as periodic messages elsewhere.

The module's functions act on the tracker of the current context, and do nothing without one.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import Any

from tasks.common.console import progress_display
from tasks.common.formatting import format_duration, remove_control_characters
from tasks.common.logs import ConsoleHandler, send_to_flow_run

logger = logging.getLogger(__name__)

UPDATE_INTERVAL_SECONDS = 1.0
MAX_SILENCE_SECONDS = 25.0


@dataclass(frozen=True)
class FlowProgress:
    """What a flow is doing. The field names are stored keys."""

    start_time: float  # Unix time
    step: str = "start"
    detail: str = ""  # such as the runs that are training
    expected_end_time: float | None = None
    parent_run_id: str = ""  # in MLflow

    def get_remaining_seconds(self, now: float) -> float | None:
        """Return the estimated time left, or None if there is no estimate or it has passed."""
        remaining_seconds = (self.expected_end_time or now) - now
        return remaining_seconds if remaining_seconds > 0 else None

    def get_fraction(self, now: float) -> float | None:
        """Return the elapsed fraction of the estimated duration, if there is an estimate."""
        remaining_seconds = self.get_remaining_seconds(now)
        if remaining_seconds is None:
            return None
        return 1 - remaining_seconds / (remaining_seconds + now - self.start_time)

    def describe_step(self) -> str:
        """Return the step with its detail."""
        return f"{self.step} ({self.detail})" if self.detail else self.step

    def describe_time(self, now: float) -> str:
        """Return the elapsed time, and the estimated time left if there is one."""
        text = f"{format_duration(now - self.start_time)} so far"
        remaining_seconds = self.get_remaining_seconds(now)
        if remaining_seconds is None:
            return text
        return f"{text}, about {format_duration(remaining_seconds)} left"


class ProgressTracker:
    """Holds a flow's `progress`, which a background thread displays and passes to `on_change`."""

    def __init__(self, on_change: Callable[[FlowProgress], None]) -> None:
        self.progress = FlowProgress(start_time=time.time())
        self._on_change = on_change
        self._stop_event = threading.Event()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Display the progress, and receive this context's updates, during the block."""
        token = _active_tracker.set(self)
        # The copy of the context lets the thread log to the Prefect flow run.
        thread = threading.Thread(target=copy_context().run, args=(self._run_loop,), daemon=True)
        with progress_display:
            thread.start()
            try:
                yield
            finally:
                self._stop_event.set()
                thread.join()
                _active_tracker.reset(token)

    def _run_loop(self) -> None:
        bar_id = progress_display.add_task("", total=None, time="")
        saved_progress = None
        last_message_time = time.monotonic()
        while True:
            progress = self.progress
            now = time.time()
            fraction = progress.get_fraction(now)
            step = remove_control_characters(progress.describe_step())
            progress_display.update(bar_id, description=step, time=progress.describe_time(now))
            if fraction is not None:
                progress_display.update(bar_id, total=1, completed=fraction)
            last_message_time = max(last_message_time, ConsoleHandler.last_emit_time)
            if time.monotonic() - last_message_time > MAX_SILENCE_SECONDS:
                _report_progress(f"Working: {step}; {progress.describe_time(now)}.")
                last_message_time = time.monotonic()
            if progress != saved_progress:
                with suppress(OSError):  # a full disk is reported by the flow's own writes
                    self._on_change(progress)
                saved_progress = progress
            if self._stop_event.wait(UPDATE_INTERVAL_SECONDS):
                progress_display.remove_task(bar_id)
                return


_active_tracker: ContextVar[ProgressTracker | None] = ContextVar("progress_tracker", default=None)


def is_progress_tracked() -> bool:
    """Return whether this context has a tracker."""
    return _active_tracker.get() is not None


def update_progress(**changes: Any) -> None:
    """Change fields of the active tracker's `FlowProgress`."""
    if tracker := _active_tracker.get():
        tracker.progress = replace(tracker.progress, **changes)


def set_remaining_seconds(seconds: float) -> None:
    """Estimate that the flow ends in `seconds`."""
    update_progress(expected_end_time=time.time() + seconds)


def _report_progress(message: str) -> None:
    if progress_display.disable:
        logger.info("%s", message)
    else:  # the terminal has the bar
        send_to_flow_run([message])
