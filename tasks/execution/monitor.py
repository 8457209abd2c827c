"""The driver's side of training: turn workers' reports into records, messages and progress."""

import logging
import re
import time
from itertools import islice

from plantmodels.common.errors import InfrastructureError
from plantmodels.training.distributed import NcclError
from tasks.common.console import progress_display
from tasks.common.formatting import format_hyperparameters, get_last_traceback_line
from tasks.common.progress import set_remaining_seconds, update_progress
from tasks.execution.messages import RunReport
from tasks.planning.estimator import extrapolate_finalization_seconds
from tasks.runs.checkpoints import CheckpointCleaner
from tasks.runs.result import SELECTION_METRIC, STEP_FRACTION_METRIC, RunResult
from tasks.runs.spec import RunSpec
from tasks.tracking.run_logger import RunLogger

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of a run whose worker dies
MAX_DESCRIBED_RUNS = 2


class RunMonitor:
    """Receives the events of every run of a flow, whichever backend trains it."""

    def __init__(self, run_logger: RunLogger, checkpoint_cleaner: CheckpointCleaner) -> None:
        self._run_logger = run_logger
        self._checkpoint_cleaner = checkpoint_cleaner
        self._runs: dict[str, RunResult] = {}  # by run key
        self._fractions: dict[str, float] = {}  # of each running run, by run key
        self._first_report: tuple[float, float] | None = None  # a single run's time and fraction
        self._has_warned_of_uploads = False

    def restore_run(self, spec: RunSpec) -> RunResult | None:
        """Return the state of `spec`, if it has started in this flow or before its interruption.

        For a run that had ended, this completes its MLflow record and deletes its checkpoint.
        """
        if spec.run_key in self._runs:
            return self._runs[spec.run_key]
        run = self._run_logger.restore_run(spec)
        if run and run.has_ended:
            self._runs[spec.run_key] = run
            self._checkpoint_cleaner.delete_checkpoint(spec)
        return run

    def get_run(self, spec: RunSpec) -> RunResult:
        """Return the state of `spec`, which must have started."""
        return self._runs[spec.run_key]

    def start_run(self, spec: RunSpec) -> RunResult:
        """Record that a worker has taken `spec`. For a run that has started, change nothing."""
        if spec.run_key not in self._runs:
            self._runs[spec.run_key] = self._run_logger.start_run(spec)
            self._fractions[spec.run_key] = 0.0
            self._describe_running_runs()
        return self._runs[spec.run_key]

    def handle_report(self, spec: RunSpec, report: RunReport, is_pruned: bool = False) -> None:
        """Record `report`. With `is_pruned`, the scheduler has stopped the run at this report."""
        run = self.start_run(spec)
        if report.infrastructure_error:
            raise InfrastructureError(report.infrastructure_error)
        if report.upload_error and not self._has_warned_of_uploads:
            self._has_warned_of_uploads = True
            logger.warning(
                "Training continues, but checkpoints are not being stored: %s", report.upload_error
            )
        if report.error:
            self._run_logger.record_failure(run, report.error)
        elif report.is_final or is_pruned:
            self._run_logger.record_epochs(
                run,
                report.history,
                report.val_class_indices,
                status="completed" if report.is_final else "pruned",
            )
        elif report.history:
            self._run_logger.record_epochs(run, report.history, report.val_class_indices)
        if spec.stage == "single" and not report.error:
            self._estimate_remaining_time(run, report.progress)
        if run.has_ended:
            self._finish_run(run)
        else:
            self._update_progress(spec, report)

    def handle_restart(self, spec: RunSpec) -> None:
        """Report that `spec` lost a worker and is queued again."""
        logger.warning("%s lost a worker, and will resume from its checkpoint.", spec.name)

    def handle_restart_limit(self, spec: RunSpec, error: str, world_size: int = 1) -> None:
        """Fail `spec`, whose worker has died once more than `MAX_RESTARTS`, last with `error`.

        Raises:
            InfrastructureError: `error` is from NCCL, so every other run would fail too.
        """
        nccl_causes = re.findall(rf"\b{NcclError.__name__}: (.*)", error)
        if nccl_causes:
            raise InfrastructureError(
                f"{spec.name} failed {MAX_RESTARTS + 1} times, last in NCCL ({nccl_causes[-1]}). "
                "Set NCCL_DEBUG=INFO on the nodes and see Ray's logs; check NCCL_SOCKET_IFNAME "
                "and the size of /dev/shm, or set sweep.gpus_per_trial=1."
            )
        cause = "perhaps out of memory"
        if world_size > 1:  # the watchdog aborts the process, so there is no Python exception
            cause += " or aborted by NCCL's watchdog"
        message = (
            f"{error}\nIts worker died {MAX_RESTARTS + 1} times, {cause}; "
            "lower train.micro_batch, or see Ray's logs."
        )
        self.handle_report(spec, RunReport(progress=0.0, error=message))

    def _update_progress(self, spec: RunSpec, report: RunReport) -> None:
        self._fractions[spec.run_key] = report.progress
        self._describe_running_runs()
        if report.history and spec.stage != "search" and progress_display.disable:
            epoch = report.history[-1]
            logger.info(
                "%s: epoch %d/%d, F1 %s",
                spec.name,
                epoch["epoch"],
                spec.config.training.epochs,
                f"{epoch[SELECTION_METRIC]:.1%}",
            )

    def _describe_running_runs(self) -> None:
        descriptions = [
            f"{self._runs[run_key].spec.name} at {fraction:.0%}"
            for run_key, fraction in islice(self._fractions.items(), MAX_DESCRIBED_RUNS)
        ]
        if len(self._fractions) > MAX_DESCRIBED_RUNS:
            descriptions.append(f"{len(self._fractions) - MAX_DESCRIBED_RUNS} more")
        update_progress(detail=", ".join(descriptions))

    def _estimate_remaining_time(self, run: RunResult, fraction: float) -> None:
        """Extrapolate from the first report, since a flow of one run has no benchmark."""
        now = time.monotonic()
        self._first_report = start_time, start_fraction = self._first_report or (now, fraction)
        if fraction <= start_fraction:
            return
        seconds = (1 - fraction) * (now - start_time) / (fraction - start_fraction)
        if run.history:
            image_counts = self._run_logger.get_manifest(run.spec).count_by_split()
            seconds += extrapolate_finalization_seconds(run.history[-1], image_counts)
        set_remaining_seconds(seconds)

    def _finish_run(self, run: RunResult) -> None:
        del self._fractions[run.spec.run_key]
        self._describe_running_runs()
        self._checkpoint_cleaner.delete_checkpoint(run.spec)
        if run.status == "failed":
            logger.warning("%s failed: %s", run.spec.name, get_last_traceback_line(run.error))
        else:
            logger.info("%s", _format_result(run))


def _format_result(run: RunResult) -> str:
    spec = run.spec
    last_epoch = run.history[-1]
    name = spec.name
    if spec.stage == "search" and spec.hyperparameters:
        name += f" ({format_hyperparameters(spec.hyperparameters)})"
    if run.status == "pruned":
        outcome = f"pruned after epoch {last_epoch['epoch']}"
    elif run.was_cut_by_deadline:
        outcome = f"done, in {last_epoch[STEP_FRACTION_METRIC]:.0%} of its steps to keep the budget"
    else:
        outcome = "done"
    return f"{name}: validation macro F1 {last_epoch[SELECTION_METRIC]:.1%}, {outcome}."
