"""Track a run's position in its schedule, by steps and by a time limit."""

import time

from plantmodels.training.distributed import DistributedContext


def compute_schedule_progress(step_fraction: float, time_fraction: float) -> float:
    """Return the schedule position, from 0 to 1.

    It follows `step_fraction` unless the run is behind its time limit. The time-based position
    rises from 0 at `time_fraction` 0.5 to 1 at the limit.
    """
    return min(1.0, max(step_fraction, 2 * time_fraction - 1))


class Schedule:
    """The `progress` that drives the learning rate and the image size. It is equal on all ranks."""

    def __init__(
        self,
        total_steps: int,
        completed_steps: int,
        time_limit_seconds: float,
        distributed: DistributedContext,
    ) -> None:
        self.total_steps = total_steps
        self.completed_steps = completed_steps
        self.time_limit_seconds = max(time_limit_seconds, 1e-9)  # a deadline may have passed
        self.distributed = distributed
        self.start_time = time.monotonic()
        self.progress = self.step_fraction

    @property
    def step_fraction(self) -> float:
        """The fraction of the planned steps that have run."""
        return self.completed_steps / self.total_steps

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1

    def record_step(self) -> None:
        """Count one completed step, and update `progress`. Every rank must call this."""
        self.completed_steps += 1
        time_fraction = (time.monotonic() - self.start_time) / self.time_limit_seconds
        local_progress = compute_schedule_progress(self.step_fraction, time_fraction)
        self.progress = self.distributed.all_reduce_max(local_progress)
