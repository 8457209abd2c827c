"""Open the services that the tasks of one training flow share, and close them however it ends."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Final, Literal

from mlflow.exceptions import MlflowException

from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from plantmodels.networks.custom.config import CustomConfig
from tasks.common.environment import has_external_ray_cluster
from tasks.common.provenance import get_code_version_tags
from tasks.common.workspace import Workspace
from tasks.config.adaptation import adapt_to_dataset
from tasks.config.custom_networks import record_trained_network
from tasks.config.schema import Settings
from tasks.execution.executor import Executor
from tasks.execution.monitor import RunMonitor
from tasks.execution.selection import open_executor
from tasks.pipeline.continuation import inherit_best_hyperparameters, start_extension
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.parent_run import clean_up_abandoned_flows, open_parent_run
from tasks.pipeline.preflight import validate_incumbents
from tasks.pipeline.resume import SweepRequest, save_request, validate_resumed_flow
from tasks.registry.model_registry import ModelRegistry
from tasks.runs.checkpoints import CheckpointCleaner
from tasks.runs.state_store import FlowStateStore
from tasks.storage.artifact_store import ArtifactStore
from tasks.storage.store_selection import open_artifact_store
from tasks.tracking.run_logger import RunLogger
from tasks.tracking.tracker import ExperimentTracker

# Stored in flow state and in the parent run's `stage` tag.
FlowKind = Literal["sweep", "train", "retrain", "distill", "study", "estimate"]


class FlowSession:
    """Handles to a flow's services. It holds no results.

    It is not a dataclass, since Prefect would traverse every image record for each task.
    """

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        manifest: Manifest,
        state_store: FlowStateStore,
        tracker: ExperimentTracker,
        run_logger: RunLogger,
        executor: Executor,
    ) -> None:
        self.workspace: Final = workspace
        self.settings: Final = settings
        self.manifest: Final = manifest
        self.state_store: Final = state_store
        self.tracker: Final = tracker
        self.run_logger: Final = run_logger
        self.executor: Final = executor
        self.artifact_store: Final = executor.artifact_store
        self.dataset_store: Final = DatasetStore(workspace.dataset_directory)
        self.registry: Final = ModelRegistry(tracker.client, settings.name)


@contextmanager
def open_session(
    kind: FlowKind,
    workspace: Workspace,
    settings: Settings,
    dataset_version: str,
    request: SweepRequest | None = None,
    overlays: Sequence[Manifest] = (),
    run_tags: dict[str, str] | None = None,
) -> Iterator[FlowSession]:
    """Open the flow's state, its MLflow parent run and its executor.

    Args:
        request: A sweep's options, which make the flow resumable.
        overlays: Other splits of `dataset_version` on which a study trains.
        run_tags: More tags for the child runs and the registered versions.
    """
    manifest = DatasetStore(workspace.dataset_directory).load_manifest(dataset_version)
    tracker = ExperimentTracker(workspace, settings.name)
    if kind == "train" and not manifest.overlay_name:  # a sweep evaluates them before it trains
        validate_incumbents(workspace, settings, ModelRegistry(tracker.client, settings.name))
    artifact_store = prepare_artifact_store(workspace, settings.name)
    params: dict[str, Any] = {"dataset_version": dataset_version, "preset": settings.preset}
    tags = get_code_version_tags() | params
    if manifest.overlay_name:
        tags["split_overlay"] = manifest.overlay_name
    if request:
        params |= {f"sweep.{name}": value for name, value in vars(settings.sweep).items()}

    resumed_flow_id = request.resumed_flow_id if request else None
    added_trial_count = request.added_trial_count if request else 0
    with FlowStateStore.acquire(workspace, resumed_flow_id, added_trial_count > 0) as state_store:
        for config in settings.run_configs.values():
            if isinstance(config.model, CustomConfig):
                record_trained_network(workspace.root, config.network, config.model.code_hash)
        if resumed_flow_id:
            validate_resumed_flow(state_store, dataset_version, artifact_store.location)
        state_store.update_metadata(
            kind=kind, dataset_version=dataset_version, artifact_location=artifact_store.location
        )
        if request:
            save_request(state_store, request, settings)
        if added_trial_count:
            start_extension(state_store, settings, added_trial_count)
        elif request and not resumed_flow_id:
            state_store.update_metadata(has_trial_seeds=True)
            inherit_best_hyperparameters(workspace, state_store)
        clean_up_abandoned_flows(workspace, tracker, artifact_store)
        # A sweep that is resumed with another budget must keep its transformer.
        budget = settings.sweep.budget if kind == "sweep" else None
        first_budget = state_store.metadata.get("first_budget", budget)
        state_store.update_metadata(first_budget=first_budget)
        settings = adapt_to_dataset(settings, manifest, kind == "sweep", first_budget)
        run_count = 1
        # A run gets several GPUs only if even the larger stage leaves some idle.
        if kind == "sweep":
            run_count = max(settings.sweep.trials, settings.sweep.max_finalist_runs)
        with (
            open_parent_run(
                state_store, tracker, artifact_store, [manifest, *overlays], params, tags, run_tags
            ) as run_logger,
            closing(CheckpointCleaner(artifact_store)) as checkpoint_cleaner,
            open_executor(
                workspace,
                settings,
                dataset_version,
                artifact_store,
                RunMonitor(run_logger, checkpoint_cleaner),
                run_count=run_count,
                requires_ray=kind not in ("train", "retrain", "distill"),
            ) as executor,
        ):
            log_settings = partial(
                tracker.client.log_dict,
                run_logger.parent_run_id,
                json.loads(json.dumps(settings.to_dict())),  # YAML would tag tuples
                "settings.yaml",
            )
            run_logger.enqueue_operation("the settings", log_settings)
            yield FlowSession(
                workspace, settings, manifest, state_store, tracker, run_logger, executor
            )
    if request:  # this sweep supersedes the finished one before it
        with suppress(MlflowException, OSError):  # the next flow tries again
            clean_up_abandoned_flows(workspace, tracker, artifact_store)


@retried_task
def prepare_artifact_store(workspace: Workspace, workspace_name: str) -> ArtifactStore:
    """Return the store that workers use, after pushing the dataset to it if they need that."""
    return open_artifact_store(workspace, workspace_name, has_external_ray_cluster())
