"""Divide the CPUs, GPUs and memory of a cluster among concurrent runs."""

import math
from dataclasses import dataclass, replace

from plantmodels.common.errors import PlantlabError
from tasks.config.schema import SweepConfig

NodeResources = dict[str, float]  # under Ray's names: "CPU", "GPU" and "memory"

MAX_CPUS_PER_WORKER = 16  # one small network gains little from more threads
MAX_RUNS_PER_GPU = 4
MIN_BATCH_SIZE_PER_GPU = 32  # with fewer images, a GPU idles and batch norm is noisy
MEMORY_MARGIN = 1.3
GPU_MEMORY_MARGIN = 1.5  # other hyperparameters may need more memory than the benchmarked ones


@dataclass(frozen=True)
class ResourceAllocation:
    """How many runs train at once, and the resources of each of their worker processes."""

    concurrent_runs: int
    cpus_per_worker: int
    gpus_per_worker: float  # at most 1
    world_size: int = 1  # data-parallel workers in one run
    spans_nodes: bool = False  # only if no node can hold a whole run
    peak_bytes_per_worker: int = 0  # of the machine's memory; 0 until it is measured
    shares_process: bool = False  # the runs of one GPU train on the streams of one process

    def __str__(self) -> str:
        return f"{self.concurrent_runs} at a time, each with {self.format_run_resources()}"

    @property
    def bundles(self) -> list[NodeResources]:
        """One run's placement group, with a bundle for each rank."""
        bundle: NodeResources = {"CPU": self.cpus_per_worker}
        if self.gpus_per_worker:
            bundle["GPU"] = self.gpus_per_worker
        return [bundle] * self.world_size

    @property
    def placement_strategy(self) -> str:
        """Ray's strategy for `bundles`. PACK spreads them over nodes if no single node is free."""
        return "STRICT_PACK" if self.world_size > 1 and not self.spans_nodes else "PACK"

    def format_run_resources(self) -> str:
        """Describe one run's resources, such as `2 GPUs and 8 CPU cores`."""
        cpu_count = self.cpus_per_worker * self.world_size
        gpu_count = self.gpus_per_worker * self.world_size
        cpus = f"{cpu_count} CPU cores" if cpu_count > 1 else "1 CPU core"
        if not gpu_count:
            return cpus
        return f"{gpu_count:.3g} {'GPUs' if gpu_count > 1 else 'GPU'} and {cpus}"

    def count_workers_on_node(self, node: NodeResources) -> int:
        """Count the workers that fit on `node`. A fractional GPU never spans two devices."""
        worker_count = int(node.get("CPU", 0) // self.cpus_per_worker)
        if self.gpus_per_worker:
            workers_per_gpu = int(1 / self.gpus_per_worker)
            worker_count = min(worker_count, int(node.get("GPU", 0)) * workers_per_gpu)
        return worker_count if self.spans_nodes else worker_count - worker_count % self.world_size

    def count_threads(self, busy_worker_count: int) -> int:
        """Count a worker's threads, if `busy_worker_count` workers share the cores of all."""
        shared_count = self.cpus_per_worker * self.concurrent_runs // max(1, busy_worker_count)
        return max(self.cpus_per_worker, min(MAX_CPUS_PER_WORKER, shared_count))

    def count_runs_on_nodes(self, nodes: list[NodeResources]) -> int:
        """Count the runs that fit on `nodes` together."""
        return sum(map(self.count_workers_on_node, nodes)) // self.world_size

    def count_runs_within_memory(self, nodes: list[NodeResources]) -> int:
        """Count the runs that fit on `nodes` and in their memory. One is always assumed to."""
        run_count = self.count_runs_on_nodes(nodes)
        if not self.peak_bytes_per_worker:
            return run_count
        usable_nodes = filter(self.count_workers_on_node, nodes)
        available_bytes = sum(node.get("memory", 0) for node in usable_nodes)
        bytes_per_run = MEMORY_MARGIN * self.world_size * self.peak_bytes_per_worker
        return min(run_count, max(1, int(available_bytes // bytes_per_run)))


def allocate_resources(
    nodes: list[NodeResources],
    sweep: SweepConfig,
    run_count: int,
    batch_size: int,
    max_runs_per_gpu: int = 1,
) -> ResourceAllocation:
    """Allocate `nodes` to `run_count` runs, honoring the requests in `sweep`.

    Args:
        batch_size: The smallest of the runs, which limits how many GPUs one run can use.
        max_runs_per_gpu: How many runs fit in the memory of one GPU.
    """
    gpus_per_run = sweep.gpus_per_trial
    if gpus_per_run is None:
        gpus_per_run = _choose_gpus_per_run(
            nodes, run_count, batch_size, sweep.cpus_per_trial or 1, max_runs_per_gpu
        )
    allocation = create_minimum_allocation(gpus_per_run, sweep.cpus_per_trial)
    allocation = replace(allocation, shares_process=sweep.share_process and 0 < gpus_per_run < 1)
    if not allocation.count_runs_on_nodes(nodes):
        allocation = replace(allocation, spans_nodes=True)
    _validate_feasible(allocation, nodes)
    if sweep.cpus_per_trial is None:
        cpu_count = _choose_cpus_per_worker(allocation, nodes, run_count)
        allocation = replace(allocation, cpus_per_worker=cpu_count)
    return replace(allocation, concurrent_runs=allocation.count_runs_on_nodes(nodes))


def create_minimum_allocation(gpus_per_run: float, cpus_per_run: int | None) -> ResourceAllocation:
    """Return the allocation of one run on one node, with a core for each rank by default."""
    world_size = max(1, int(gpus_per_run))
    return ResourceAllocation(
        concurrent_runs=1,
        cpus_per_worker=max(1, (cpus_per_run or 1) // world_size),
        gpus_per_worker=min(gpus_per_run, 1),
        world_size=world_size,
    )


def count_runs_per_gpu(gpu_memory_fraction: float) -> int:
    """Count the runs that fit on a GPU, given the fraction of its memory that one run used."""
    return int(1 / (GPU_MEMORY_MARGIN * gpu_memory_fraction))


def limit_concurrency_to_memory(
    allocation: ResourceAllocation, nodes: list[NodeResources], peak_bytes_per_worker: int
) -> ResourceAllocation:
    """Lower `allocation.concurrent_runs` until the runs fit in the memory of `nodes`."""
    allocation = replace(allocation, peak_bytes_per_worker=peak_bytes_per_worker)
    max_runs = max(1, allocation.count_runs_within_memory(nodes))
    return replace(allocation, concurrent_runs=min(allocation.concurrent_runs, max_runs))


def _validate_feasible(allocation: ResourceAllocation, nodes: list[NodeResources]) -> None:
    if allocation.count_runs_on_nodes(nodes):
        return
    gpu_count = sum(node.get("GPU", 0) for node in nodes)
    cpu_count = sum(node.get("CPU", 0) for node in nodes)
    machines = "this machine" if len(nodes) == 1 else f"{len(nodes)} machines"
    raise PlantlabError(
        f"A run asks for {allocation.format_run_resources()}, which {machines} with "
        f"{gpu_count:g} GPUs and {cpu_count:g} cores can never give; "
        "lower sweep.gpus_per_trial or sweep.cpus_per_trial."
    )


def _choose_cpus_per_worker(
    minimum: ResourceAllocation, nodes: list[NodeResources], run_count: int
) -> int:
    """Divide each usable node's cores among its workers, and return the smallest result."""
    cpu_counts = []
    for node in filter(minimum.count_workers_on_node, nodes):
        if minimum.gpus_per_worker:
            worker_count = minimum.count_workers_on_node(node)
        else:  # two runs on half the cores each have more throughput than one on all of them
            worker_count = min(run_count, 2)
        cpu_counts.append(int(node["CPU"] // worker_count))
    return min(MAX_CPUS_PER_WORKER, max(1, min(cpu_counts)))


def _choose_gpus_per_run(
    nodes: list[NodeResources],
    run_count: int,
    batch_size: int,
    cpus_per_run: int,
    max_runs_per_gpu: int,
) -> float:
    """Share a GPU only if runs outnumber GPUs, and give a run several only if some are idle.

    The result never spans machines, whose network may be slower than one GPU.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1 and node.get("CPU")]
    if not gpu_nodes:
        return 0
    gpu_counts = [int(min(node["GPU"], node["CPU"])) for node in gpu_nodes]
    total_gpu_count = sum(gpu_counts)
    if run_count > total_gpu_count:
        runs_per_gpu = min(
            max_runs_per_gpu,
            MAX_RUNS_PER_GPU,
            min(node["CPU"] // node["GPU"] // cpus_per_run for node in gpu_nodes),
            math.ceil(run_count / total_gpu_count),
        )
        return 1 / max(1, runs_per_gpu)
    max_world_size = min(
        *gpu_counts, batch_size // MIN_BATCH_SIZE_PER_GPU, total_gpu_count // run_count
    )
    for world_size in range(max_world_size, 1, -1):
        if all(gpu_count % world_size == 0 for gpu_count in gpu_counts):
            return world_size
    return 1
