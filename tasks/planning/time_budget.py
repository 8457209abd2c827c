"""A sweep's wall-clock limit."""

import time
from contextvars import ContextVar
from dataclasses import dataclass

# The CLI sets this, so that the budget also covers starting Python and Prefect.
command_start_time: ContextVar[float | None] = ContextVar("command_start_time", default=None)


@dataclass(frozen=True)
class TimeBudget:
    """A limit of `total_seconds`, counted from the Unix time `start_time`."""

    start_time: float
    total_seconds: float

    @classmethod
    def from_command_start(cls, total_seconds: float) -> "TimeBudget":
        """Start a budget at `command_start_time` if that is set, and otherwise now."""
        return cls(command_start_time.get() or time.time(), total_seconds)

    @property
    def elapsed_seconds(self) -> float:
        """The time since `start_time`."""
        return time.time() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        """The time until the limit, which is negative once it has passed."""
        return self.total_seconds - self.elapsed_seconds
