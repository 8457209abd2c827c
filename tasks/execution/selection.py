"""Choose a flow's executor."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from tasks.common.environment import has_external_ray_cluster
from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.execution.devices import detect_local_resources
from tasks.execution.executor import Executor
from tasks.execution.local_executor import LocalExecutor
from tasks.execution.monitor import RunMonitor
from tasks.planning.allocation import allocate_resources
from tasks.storage.artifact_store import ArtifactStore, prefetch_dataset


@contextmanager
def open_executor(
    workspace: Workspace,
    settings: Settings,
    dataset_version: str,
    artifact_store: ArtifactStore,
    monitor: RunMonitor,
    run_count: int,
    requires_ray: bool,
) -> Iterator[Executor]:
    """Yield an executor that is sized for `run_count` runs, and free its workers afterwards.

    It is local unless `requires_ray` is set, `RAY_ADDRESS` names a cluster, or a run is
    data-parallel.
    """
    allocate = partial(
        allocate_resources,
        sweep=settings.sweep,
        run_count=run_count,
        batch_size=settings.min_batch_size,
    )
    if not requires_ray and not has_external_ray_cluster():
        allocation = allocate([detect_local_resources()])
        if allocation.world_size == 1:
            local_executor = LocalExecutor(allocation, artifact_store, monitor)
            yield local_executor
            local_executor.release_workers()
            return

    # Imported here, so that a local flow never imports Ray.
    from tasks.execution.autoscaler import find_autoscaler
    from tasks.execution.cluster import connect_to_ray, list_cluster_nodes
    from tasks.execution.provisioning import provision_first_run
    from tasks.execution.ray_executor import RayExecutor
    from tasks.execution.scaler import ClusterScaler
    from tasks.execution.trainer_host import open_host_registry

    with connect_to_ray(workspace.get_state_directory("ray")):
        read_autoscaler = find_autoscaler() if has_external_ray_cluster() else None
        if read_autoscaler:
            provision_first_run(settings.sweep, read_autoscaler)
        allocation = allocate(list(list_cluster_nodes().values()))
        scaler = None
        if has_external_ray_cluster():
            decode_specs = {
                decode_spec
                for config in settings.run_configs.values()
                for decode_spec in (
                    config.training.decode_spec,
                    config.training.augmentation_decode_spec,
                )
            }
            prefetch = partial(prefetch_dataset, artifact_store, dataset_version, decode_specs)
            scaler = ClusterScaler(prefetch, has_autoscaler=read_autoscaler is not None)
            scaler.prepare_nodes(allocation)
        shares_idle_cores = not (
            has_external_ray_cluster()
            or allocation.gpus_per_worker
            or settings.sweep.cpus_per_trial
        )
        ray_executor = RayExecutor(allocation, artifact_store, monitor, shares_idle_cores, scaler)
        try:
            shares_process = settings.sweep.share_process
            with open_host_registry(artifact_store) if shares_process else nullcontext():
                yield ray_executor
        finally:
            ray_executor.release_workers()
