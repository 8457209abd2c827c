"""Record a flow's runs: in its state store at once, and in MLflow on a background thread."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlflow.exceptions import MlflowException

from plantmodels.common.errors import OutageTimeoutError
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.predictions import Diagnosis
from tasks.common.formatting import format_error, get_last_traceback_line
from tasks.common.retry import OUTAGE_TIMEOUT_SECONDS
from tasks.common.retry_queue import RetryQueue
from tasks.runs.result import EpochMetrics, RunResult, RunStatus, name_label_sets
from tasks.runs.spec import RunSpec
from tasks.runs.state_store import FlowStateStore
from tasks.tracking.metrics import get_class_metrics, get_summary_metrics
from tasks.tracking.params import ChartAxis
from tasks.tracking.tracker import RUN_NAME_TAG, ExperimentTracker

logger = logging.getLogger(__name__)

PERMANENT_ERROR_CODES = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")
CUT_BY_DEADLINE_TAG = "hurried"
PAPER_BASELINE_TAG = "papers_setting"
TRIAL_MEMBERS_TAG = "trial_members"
SILENT_FLUSH_SECONDS = 10
MAX_ERROR_TAG_LENGTH = 1000


class RunLogger:
    """Saves each change of a run, and mirrors it to a child of the MLflow run `parent_run_id`."""

    def __init__(
        self,
        tracker: ExperimentTracker,
        parent_run_id: str,
        state_store: FlowStateStore,
        manifests: Sequence[Manifest],
        tags: dict[str, str],
    ) -> None:
        """`manifests` has every dataset version that the runs use. Each run gets `tags`."""
        self.parent_run_id = parent_run_id
        self.tags = tags
        self.chart_axes: dict[str, list[ChartAxis]] = {}  # of the saved views, by network
        self.queue = RetryQueue()
        self._tracker = tracker
        self._state_store = state_store
        self._manifests = {manifest.id: manifest for manifest in manifests}
        self._val_records: dict[str, list[ImageRecord]] = {}  # by dataset version
        # The rest are keyed by run name.
        self._existing_runs = tracker.list_child_runs(parent_run_id)  # from before a resume
        self._logged_epoch_counts: dict[str, int] = {}
        self._creation_attempts: set[str] = set()

    def restore_run(self, spec: RunSpec) -> RunResult | None:
        """Return the run `spec` from before an interruption, and update MLflow if it lags."""
        run = self._state_store.load_run(spec)
        if run is None:
            return None
        run.mlflow_run_id, logged_status = self._existing_runs.get(spec.name, ("", ""))
        if run.has_ended and logged_status != run.status:
            self._enqueue_run(run)
        return run

    def start_run(self, spec: RunSpec) -> RunResult:
        """Record that `spec` starts or resumes, and return its result so far."""
        run = self.restore_run(spec) or RunResult(spec)
        self._save_run(run)
        return run

    def record_epochs(
        self,
        run: RunResult,
        history: list[EpochMetrics],
        val_class_indices: list[list[int]],
        status: RunStatus = "running",
    ) -> None:
        """Record the new epochs of `history`, which starts at epoch 1, and the run's `status`.

        An epoch that a restarted run repeats keeps its first record, unless it is the last.
        """
        run.status = status
        if run.has_ended:
            run.history = run.history[: len(history) - 1]
        classes = self.get_manifest(run.spec).classes
        run.val_predictions = name_label_sets(val_class_indices, classes)
        new_epochs = [epoch | {"time": time.time()} for epoch in history[len(run.history) :]]
        if new_epochs:  # the predictions belong to the last one
            new_epochs[-1] = get_summary_metrics("val", self.score_validation(run)) | new_epochs[-1]
        run.history = run.history + new_epochs  # a new list: queued snapshots share the old one
        self._save_run(run)

    def record_failure(self, run: RunResult, error: str) -> None:
        """Record that `run` has failed with the traceback `error`."""
        run.status = "failed"
        run.error = error
        self._save_run(run)

    def get_manifest(self, spec: RunSpec) -> Manifest:
        """Return the dataset version on which `spec` trains."""
        return self._manifests[spec.dataset_version]

    def score_validation(self, run: RunResult) -> EvaluationResult:
        """Score the latest validation predictions of `run`."""
        version = run.spec.dataset_version
        if version not in self._val_records:
            self._val_records[version] = self.get_manifest(run.spec).get_split("val")
        diagnoses = [
            labels if isinstance(labels, str) else Diagnosis(tuple(labels))
            for labels in run.val_predictions
        ]
        return EvaluationResult(self._val_records[version], diagnoses)

    def enqueue_operation(self, key: Hashable, operation: Callable[[], object]) -> None:
        """Queue an idempotent MLflow `operation`, replacing a pending one with the same `key`."""

        def run_operation() -> None:
            try:
                operation()
            except MlflowException as error:  # for example, the user has deleted the run
                if error.error_code not in PERMANENT_ERROR_CODES:
                    raise
                logger.warning("MLflow refused a record of %s (%s).", key, format_error(error))

        self.queue.put(key, run_operation)

    def flush(self) -> None:
        """Wait until MLflow is up to date, after which every run has its `mlflow_run_id`."""
        if self.queue.wait_until_empty(SILENT_FLUSH_SECONDS):
            return
        logger.warning("Waiting for MLflow. The runs are safe in the workspace meanwhile.")
        if not self.queue.wait_until_empty(OUTAGE_TIMEOUT_SECONDS):
            error = self.queue.last_error
            cause = format_error(error) if error else "no answer"
            raise OutageTimeoutError(f"MLflow cannot be reached ({cause}); check the server.")

    def close(self) -> None:
        """Stop the background thread, and drop pending operations."""
        self.queue.close()

    def _save_run(self, run: RunResult) -> None:
        self._state_store.save_run(run)
        self._enqueue_run(run)

    def _enqueue_run(self, run: RunResult) -> None:
        self.enqueue_operation(run.spec.name, partial(self._publish_run, run, replace(run)))

    def _publish_run(self, run: RunResult, snapshot: RunResult) -> None:
        """Bring MLflow up to `snapshot`, a copy of `run`, which the driver keeps changing."""
        name = run.spec.name
        run.mlflow_run_id = run_id = run.mlflow_run_id or self._create_mlflow_run(run.spec)
        is_first_batch = name not in self._logged_epoch_counts
        if is_first_batch and name in self._existing_runs:
            self._tracker.reopen_run(run_id)
        params = self._get_unlogged_params(run.spec, run_id) if is_first_batch else {}
        epochs = snapshot.history[self._logged_epoch_counts.get(name, 0) :]
        tags = {}
        client = self._tracker.client
        if snapshot.status == "failed":
            tags["error"] = get_last_traceback_line(snapshot.error)[:MAX_ERROR_TAG_LENGTH]
            client.log_text(run_id, snapshot.error, "error.txt")
        elif snapshot.has_ended:
            class_f1_scores, scores = get_class_metrics("val", self.score_validation(snapshot))
            epochs = [*epochs[:-1], snapshot.history[-1] | class_f1_scores]
            if snapshot.was_cut_by_deadline:
                tags[CUT_BY_DEADLINE_TAG] = "true"
            client.log_dict(run_id, scores, "val/scores.json")
        self._tracker.log_batch(run_id, params, epochs, tags)
        self._logged_epoch_counts[name] = len(snapshot.history)
        if snapshot.has_ended:
            self._tracker.terminate_run(run_id, snapshot.status)

    def _create_mlflow_run(self, spec: RunSpec) -> str:
        if spec.name in self._creation_attempts:  # it may have succeeded without a response
            child_runs = self._tracker.list_child_runs(self.parent_run_id)
            if spec.name in child_runs:
                return child_runs[spec.name][0]
        self._creation_attempts.add(spec.name)
        tags = self.tags | {
            "mlflow.parentRunId": self.parent_run_id,
            "stage": spec.stage,
            RUN_NAME_TAG: spec.name,
            "run_key": spec.run_key,
        }
        if spec.is_paper_baseline:
            tags[PAPER_BASELINE_TAG] = "true"
        if spec.is_head_only:
            tags[TRIAL_MEMBERS_TAG] = "head"
        overlay_name = self.get_manifest(spec).overlay_name
        if overlay_name:
            tags |= {"dataset_version": spec.dataset_version, "split_overlay": overlay_name}
        return self._tracker.create_run(spec.name, tags)

    def _get_unlogged_params(self, spec: RunSpec, run_id: str) -> dict[str, Any]:
        params = spec.config.to_flat_dict() | {"dataset_version": spec.dataset_version}
        for axis in self.chart_axes.get(spec.config.network, ()):
            params |= axis.format_extra_params(params[axis.hyperparameter])
        if spec.name not in self._existing_runs:
            return params
        # MLflow rejects the whole batch if a logged parameter is now formatted differently.
        logged_params = self._tracker.client.get_run(run_id).data.params
        return {name: value for name, value in params.items() if name not in logged_params}
