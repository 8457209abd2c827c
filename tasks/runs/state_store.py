"""The state of one flow on disk, from which a sweep is resumed or extended.

    flow.json             the format, the flow's kind, its request and its plans
    runs/<run key>.json   a run's hyperparameters, epoch history and status

MLflow mirrors this state. A resumed flow reads from MLflow only which runs it already has.
"""

import json
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack

from filelock import FileLock, Timeout

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version, write_atomically
from tasks.common.workspace import Workspace
from tasks.runs.migrations import migrate_format_1_metadata
from tasks.runs.result import RunResult, RunStatus
from tasks.runs.spec import RunSpec, Stage

FORMAT_VERSION = 2
FLOWS_DIRECTORY = "flows"
LOCK_TIMEOUT_SECONDS = 5  # another command may hold a flow's lock briefly, to read its state


class FlowMetadata(TypedDict, total=False):
    """The content of `flow.json`. The field names are stored keys."""

    format: int
    has_format_1_paths: bool
    has_trial_seeds: bool
    kind: str  # sweep, train, retrain, distill, study or estimate
    dataset_version: str
    artifact_location: str
    closed: bool  # whether the flow's MLflow runs have been terminated
    request: dict[str, Any] | None  # a sweep's options, for as long as it can be continued
    last_start_time: float  # Unix time at which a sweep was last started, resumed or extended
    finish_time: float | None  # Unix time; a finished sweep can be extended, and not resumed
    identity: dict[str, Any]  # the settings that a resumed sweep must not change
    first_budget: str | None  # selects the frozen transformer, also when the sweep is resumed
    budget_start_time: float  # Unix time
    benchmarks: dict[str, dict[str, Any]]  # by resources, then by network or variant
    search_plan: dict[str, dict[str, float]]  # by network
    search_complete: bool
    finalist_plan: dict[str, Any]
    trial_limits: dict[str, int]  # by network; an extension replaces `sweep.trials` with these
    earlier_runs: list[str]  # the file stems of the runs that precede the latest extension
    initial_hyperparameters: dict[str, list[dict[str, Any]]]  # by network, from an earlier sweep
    best_hyperparameters: dict[str, list[dict[str, Any]]]  # by network, best first


@dataclass(frozen=True)
class RunSummary:
    """What a run's state file says without its `RunSpec`."""

    file_stem: str
    stage: Stage
    network: str
    trial_number: int
    hyperparameters: dict[str, Any]
    status: RunStatus
    budget_elapsed_seconds: float  # when the file was written


class FlowStateStore:
    """Reads and writes one flow's directory under `.plantlab/flows`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.flow_id = directory.name
        self.flow_key = f"{FLOWS_DIRECTORY}/{directory.name}"  # in the artifact store
        self._lock = FileLock(directory / "lock")  # released by the system if the flow is killed
        self._metadata_path = directory / "flow.json"
        self.metadata = self._read_metadata()

    @property
    def is_resumable(self) -> bool:
        """Whether this is a sweep that `--resume` can continue."""
        return bool(self.metadata.get("request")) and not self.metadata.get("finish_time")

    @property
    def is_extendable(self) -> bool:
        """Whether this is a sweep that `--extend` can continue."""
        return bool(self.metadata.get("request") and self.metadata.get("finish_time"))

    @classmethod
    @contextmanager
    def acquire(
        cls, workspace: Workspace, resumed_flow_id: str | None = None, is_extension: bool = False
    ) -> Iterator["FlowStateStore"]:
        """Lock the state of the sweep `resumed_flow_id`, or else of a new flow."""
        flow_id = resumed_flow_id or f"{time.time_ns()}-{secrets.token_hex(4)}"
        with _get_directory_lock(workspace):
            directory = workspace.get_state_directory(FLOWS_DIRECTORY) / flow_id
            directory.mkdir(exist_ok=True)
            store = cls(directory)
            with suppress(Timeout):
                store._lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        try:
            store.metadata = store._read_metadata()  # the lock's last holder may have changed it
            can_continue = store.is_extendable if is_extension else store.is_resumable
            if not store._lock.is_locked or (resumed_flow_id and not can_continue):
                raise PlantlabError(
                    f"Another command has resumed the sweep {flow_id}; wait for it, "
                    f"or leave out {'--extend' if is_extension else '--resume'}."
                )
            yield store
        finally:
            store._lock.release()

    @classmethod
    @contextmanager
    def acquire_abandoned(cls, workspace: Workspace) -> Iterator[list["FlowStateStore"]]:
        """Lock the state of every flow that is not running, and yield the last started first."""
        stores = []
        try:
            with _get_directory_lock(workspace):
                directories = workspace.get_state_directory(FLOWS_DIRECTORY).glob("*-*")
                for directory in sorted(directories, reverse=True):
                    store = cls(directory)
                    with suppress(Timeout):
                        store._lock.acquire(timeout=0)
                        stores.append(store)
            yield sorted(stores, key=lambda store: -store.metadata.get("last_start_time", 0))
        finally:
            for store in stores:
                store._lock.release()

    def update_metadata(self, **changes: Unpack[FlowMetadata]) -> None:
        """Apply `changes` to `metadata`, as JSON types, and write it."""
        self.metadata.update(json.loads(json.dumps(changes)))
        _write_json(self._metadata_path, self.metadata)

    def save_run(self, run: RunResult) -> None:
        """Write the state of `run`, replacing its earlier state."""
        spec = run.spec
        result: dict[str, Any] = {"outcome": run.status, "history": run.history, "error": run.error}
        if run.has_ended:
            result["val_predictions"] = run.val_predictions
        now = time.time()
        state = {
            "stage": spec.stage,
            "network": spec.config.network,
            "elapsed": now - self.metadata.get("budget_start_time", now),
            "config": {"number": spec.trial_number, "values": spec.hyperparameters},
            "run": result,
        }
        _write_json(self._get_run_path(spec), state)

    def load_run(self, spec: RunSpec) -> RunResult | None:
        """Return the saved state of the run `spec`, or None if it has not started."""
        path = self._get_run_path(spec)
        if not path.exists():
            return None
        result = json.loads(path.read_text())["run"]
        return RunResult(
            spec,
            status=result["outcome"],
            history=result["history"],
            val_predictions=result.get("val_predictions", []),
            error=result["error"],
        )

    def list_runs(self) -> list[RunSummary]:
        """Summarize every run that has started, in order of trial number."""
        summaries = map(_read_run_summary, self.directory.glob("runs/*.json"))
        return sorted(summaries, key=lambda summary: summary.trial_number)

    def delete(self) -> None:
        """Delete the flow's directory."""
        self._metadata_path.unlink(missing_ok=True)  # first, so that a partial one is not resumed
        shutil.rmtree(self.directory, ignore_errors=True)

    def _read_metadata(self) -> FlowMetadata:
        if not self._metadata_path.exists():
            return {"format": FORMAT_VERSION}
        metadata: Any = json.loads(self._metadata_path.read_text())
        validate_format_version(metadata["format"], FORMAT_VERSION, self._metadata_path)
        if metadata["format"] == 1:
            metadata = migrate_format_1_metadata(metadata)
        return metadata

    def _get_run_path(self, spec: RunSpec) -> Path:
        return self.directory / "runs" / f"{spec.file_stem}.json"


def find_latest_finished_sweep(stores: list[FlowStateStore]) -> FlowStateStore | None:
    """Return the sweep in `stores` that finished last, which need not have started last."""
    finished_stores = [store for store in stores if store.is_extendable]
    return max(finished_stores, key=lambda store: store.metadata["finish_time"] or 0, default=None)


def _get_directory_lock(workspace: Workspace) -> FileLock:
    """Return the lock that keeps a flow from being listed before it has locked its state."""
    return FileLock(workspace.get_state_directory("locks") / FLOWS_DIRECTORY)


def parse_hyperparameters(values: dict[str, Any]) -> dict[str, Any]:
    """Return stored `values` with JSON's lists as the tuples that a config has."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in values.items()
    }


def _read_run_summary(path: Path) -> RunSummary:
    state = json.loads(path.read_text())
    return RunSummary(
        file_stem=path.stem,
        stage=state["stage"],
        network=state["network"],
        trial_number=state["config"]["number"],
        hyperparameters=parse_hyperparameters(state["config"]["values"]),
        status=state["run"]["outcome"],
        budget_elapsed_seconds=state["elapsed"],
    )


def _write_json(path: Path, content: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content))
