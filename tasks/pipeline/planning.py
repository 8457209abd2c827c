"""Benchmark the networks on this hardware, and plan a sweep from the result."""

import logging
import time
from dataclasses import replace

from plantmodels.evaluation.calibration import select_calibration_records
from tasks.common.formatting import format_duration
from tasks.common.progress import set_remaining_seconds
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.session import FlowSession
from tasks.planning.allocation import (
    ResourceAllocation,
    allocate_resources,
    count_runs_per_gpu,
    limit_concurrency_to_memory,
)
from tasks.planning.budget import (
    ExecutionPlan,
    SearchPlan,
    estimate_sweep_seconds,
    plan_searches,
    validate_budget,
)
from tasks.planning.estimator import BenchmarkResult, RuntimeEstimator
from tasks.planning.time_budget import TimeBudget
from tasks.runs.spec import RunSpec

logger = logging.getLogger(__name__)

EXTRACTION_WORKER_BYTES = 2 * 10**9  # a worker's memory with DINOv2 base, before it is measured
MIN_SHARD_IMAGE_COUNT = 200  # fewer would not repay a worker's start-up


@pipeline_task
def extract_frozen_features(session: FlowSession) -> None:
    """Fill the feature cache on all workers. A benchmark would fill it on one."""
    executor = session.executor
    allocation = limit_concurrency_to_memory(
        executor.allocation, executor.list_nodes(), EXTRACTION_WORKER_BYTES
    )
    image_count = len(session.manifest.records)
    shard_count = min(allocation.concurrent_runs, image_count // MIN_SHARD_IMAGE_COUNT)
    if shard_count < 2 or "benchmarks" in session.state_store.metadata:
        return
    for config in session.settings.run_configs.values():
        if getattr(config.model, "has_transformer", False):
            spec = RunSpec("search", config, session.manifest.id, is_head_only=True)
            executor.extract_features(spec, shard_count)


@pipeline_task
def benchmark_networks(session: FlowSession) -> dict[str, BenchmarkResult]:
    """Measure each network's throughput and memory. A resumed sweep reuses its measurements."""
    allocation = session.executor.allocation
    resources = (
        f"{allocation.cpus_per_worker}/{allocation.gpus_per_worker:g}/{allocation.world_size}"
    )
    saved_benchmarks = session.state_store.metadata.get("benchmarks", {})
    if resources in saved_benchmarks:
        saved = saved_benchmarks[resources]
        return {network: BenchmarkResult.from_dict(result) for network, result in saved.items()}
    configs = session.settings.run_configs
    is_head_only = session.settings.has_head_only_trials
    specs = [
        RunSpec("search", config, session.manifest.id, is_head_only=is_head_only(network))
        for network, config in configs.items()
    ]
    benchmarks = dict(zip(configs, session.executor.benchmark_runs(specs), strict=True))
    serialized = {network: result.to_dict() for network, result in benchmarks.items()}
    session.state_store.update_metadata(benchmarks=saved_benchmarks | {resources: serialized})
    return benchmarks


@pipeline_task
def create_execution_plan(
    session: FlowSession, benchmarks: dict[str, BenchmarkResult], budget: TimeBudget
) -> ExecutionPlan:
    """Allocate the hardware and `budget`. A continued sweep keeps the lengths of its trials."""
    settings = session.settings
    state_store = session.state_store
    # Runs share a GPU only if even the smaller stage has more runs than there are GPUs.
    run_count = min(settings.sweep.trials, settings.sweep.max_finalist_runs)
    allocation, benchmarks = fit_allocation_to_memory(session, benchmarks, run_count)
    image_counts = session.manifest.count_by_split()
    calibration_records = select_calibration_records(session.manifest)
    estimator = RuntimeEstimator(
        benchmarks,
        image_counts,
        allocation.concurrent_runs,
        calibration_image_count=sum(map(len, calibration_records.values())) + image_counts["val"],
        exports_onnx=settings.registry.onnx,
    )

    earlier_runs = set(state_store.metadata.get("earlier_runs", ()))  # they had their own budget
    previous_runs = [run for run in state_store.list_runs() if run.file_stem not in earlier_runs]
    if previous_runs:  # neither the interruption nor restarting workers counts against the budget
        elapsed_seconds = max(run.budget_elapsed_seconds for run in previous_runs)
        budget = replace(
            budget, start_time=time.time() - elapsed_seconds + estimator.startup_seconds
        )
        running_count = sum(run.status == "running" for run in previous_runs)
        ended_count = len(previous_runs) - running_count
        logger.info("Resuming: %d runs had ended, and %d continue.", ended_count, running_count)
    logger.info("Running %s.", allocation)
    for network, config in settings.run_configs.items():
        logger.info(
            "%s trains on %.0f photos a second; a full run takes %s.",
            network,
            benchmarks[network].throughput.training,
            format_duration(estimator.estimate_run_seconds(network, config.training)),
        )
    if not previous_runs:
        validate_budget(settings, estimator, budget)

    # Trials of different lengths would not be comparable, so the first plan is kept.
    saved_searches = state_store.metadata.get("search_plan") or {
        network: search.to_dict()
        for network, search in plan_searches(settings, estimator, budget).items()
    }
    state_store.update_metadata(search_plan=saved_searches, budget_start_time=budget.start_time)
    searches = {network: SearchPlan.from_dict(saved) for network, saved in saved_searches.items()}
    plan = ExecutionPlan(allocation, estimator, budget, searches)
    if not state_store.list_runs():  # the estimate is for a whole search
        set_remaining_seconds(estimate_sweep_seconds(settings, plan))
    return plan


def extend_plan_to_new_nodes(session: FlowSession, plan: ExecutionPlan) -> ExecutionPlan:
    """Return `plan`, with more concurrent runs if nodes have joined since it was made."""
    run_count = plan.allocation.count_runs_within_memory(session.executor.list_nodes())
    if run_count <= plan.allocation.concurrent_runs:
        return plan
    return replace(
        plan,
        allocation=replace(plan.allocation, concurrent_runs=run_count),
        estimator=replace(plan.estimator, concurrent_runs=run_count),
    )


def fit_allocation_to_memory(
    session: FlowSession, benchmarks: dict[str, BenchmarkResult], run_count: int
) -> tuple[ResourceAllocation, dict[str, BenchmarkResult]]:
    """Return an allocation for `run_count` runs that fits their memory, and the throughput in it.

    Sharing a GPU is assumed to divide its throughput, and several GPUs not to increase it.
    """
    settings = session.settings
    nodes = session.executor.list_nodes()
    allocation = session.executor.allocation
    run_capacity = allocation.count_runs_on_nodes(nodes)  # nodes may have joined since
    allocation = replace(allocation, concurrent_runs=max(allocation.concurrent_runs, run_capacity))
    runs_per_device = 1.0
    gpu_memory_fraction = max(result.gpu_memory_fraction for result in benchmarks.values())
    if gpu_memory_fraction:
        max_runs_per_gpu = count_runs_per_gpu(gpu_memory_fraction)
        packed = allocate_resources(
            nodes, settings.sweep, run_count, settings.min_batch_size, max_runs_per_gpu
        )
        if packed.gpus_per_worker < allocation.gpus_per_worker:
            runs_per_device = allocation.gpus_per_worker / packed.gpus_per_worker
            allocation = packed
    peak_bytes = max(result.peak_memory_bytes for result in benchmarks.values())
    return (
        limit_concurrency_to_memory(allocation, nodes, peak_bytes),
        {name: result.share_device(runs_per_device) for name, result in benchmarks.items()},
    )
