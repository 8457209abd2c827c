import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from tasks.config.schema import SweepConfig
from tasks.planning.allocation import (
    ResourceAllocation,
    allocate_resources,
    limit_concurrency_to_memory,
)

GPU_NODE = {"CPU": 64, "GPU": 8}


def allocate_nodes(nodes, gpus=None, cpus=None, run_count=16, batch_size=32, runs_per_gpu=1):
    sweep = SweepConfig(gpus_per_trial=gpus, cpus_per_trial=cpus)
    return allocate_resources(nodes, sweep, run_count, batch_size, runs_per_gpu)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([{"CPU": 2}], {}, (2, 1, 0)),
        ([{"CPU": 1}], {}, (1, 1, 0)),
        ([{"CPU": 8}], {"run_count": 1}, (1, 8, 0)),
        ([{}, GPU_NODE], {}, (8, 8, 1)),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 4}], {"gpus": 0.5}, (4, 4, 0.5)),
        ([{"CPU": 8, "GPU": 1}], {"gpus": 0}, (2, 4, 0)),
        ([GPU_NODE, GPU_NODE], {"gpus": 16}, (1, 8, 1, 16, True)),
        # A run that fits on one machine never takes the GPUs that are left on several.
        ([GPU_NODE, GPU_NODE], {"gpus": 3}, (4, 10, 1, 3)),
        ([GPU_NODE, *[{"CPU": 2, "GPU": 1}] * 2], {"gpus": 2}, (4, 8, 1, 2)),
        ([GPU_NODE], {"gpus": 2, "cpus": 6}, (4, 3, 1, 2)),
        # Small runs share a GPU, but never while another GPU is idle.
        ([GPU_NODE], {"runs_per_gpu": 9, "run_count": 100}, (32, 2, 0.25)),
        ([GPU_NODE], {"runs_per_gpu": 9, "run_count": 16}, (16, 4, 0.5)),
        ([GPU_NODE], {"runs_per_gpu": 9, "run_count": 8}, (8, 8, 1)),
        ([{"CPU": 3, "GPU": 1}], {"runs_per_gpu": 9}, (3, 1, 1 / 3)),
        # Idle GPUs are used if the batch is large enough, and only within one machine.
        ([GPU_NODE], {"run_count": 1, "batch_size": 128}, (2, 8, 1, 4)),
        ([GPU_NODE], {"run_count": 1}, (8, 8, 1)),
        ([{"CPU": 8, "GPU": 1}] * 4, {"run_count": 1, "batch_size": 128}, (4, 8, 1)),
    ],
)
def test_allocation_matches_the_hardware(nodes, options, expected):
    assert allocate_nodes(nodes, **options) == ResourceAllocation(*expected)


@pytest.mark.parametrize(("gpu_count", "expected"), [(8, "STRICT_PACK"), (9, "PACK")])
def test_run_spans_machines_only_if_none_can_hold_it(gpu_count, expected):
    assert allocate_nodes([GPU_NODE] * 2, gpus=gpu_count).placement_strategy == expected


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ([{"CPU": 2}], {"gpus": 1}),
        ([{"CPU": 2, "GPU": 1}] * 2, {"gpus": 3}),
        ([GPU_NODE], {"gpus": 9}),
        ([GPU_NODE, GPU_NODE], {"cpus": 65}),
        ([{"CPU": 8}, {"GPU": 8}], {"gpus": 1}),
        ([{}], {}),
    ],
)
def test_infeasible_request_is_rejected(nodes, options):
    with pytest.raises(PlantlabError, match=r"sweep\.gpus_per_trial"):
        allocate_nodes(nodes, **options)


@given(
    st.lists(
        st.fixed_dictionaries({"CPU": st.integers(1, 96), "GPU": st.integers(0, 8)}), min_size=1
    ),
    st.integers(1, 200),
    st.integers(2, 512),
    st.integers(0, 20),
)
def test_default_allocation_always_fits(nodes, run_count, batch_size, runs_per_gpu):
    allocation = allocate_nodes(
        nodes, run_count=run_count, batch_size=batch_size, runs_per_gpu=runs_per_gpu
    )

    assert allocation.concurrent_runs >= 1
    assert batch_size >= 2 * allocation.world_size
    worker_count = allocation.concurrent_runs * allocation.world_size
    for resource, amount in allocation.bundles[0].items():
        assert worker_count * amount <= sum(node[resource] for node in nodes) + 1e-9


@pytest.mark.parametrize(("memory", "expected"), [(1, 1), (30, 2), (1000, 8)])
def test_concurrency_is_limited_by_memory(memory, expected):
    allocation = ResourceAllocation(8, 1, 0)
    head = {"memory": 1000}  # it holds no worker
    node = {"CPU": 8, "memory": memory}

    limited = limit_concurrency_to_memory(allocation, [head, node], 10)

    assert limited.concurrent_runs == expected


def test_memory_limit_applies_to_nodes_that_join():
    node = {"CPU": 8, "memory": 26}
    limited = limit_concurrency_to_memory(ResourceAllocation(8, 1, 0), [node], 10)

    assert limited.count_runs_within_memory([node] * 3) == 6


@given(st.integers(1, 64), st.integers(1, 32), st.data())
def test_busy_workers_never_use_more_than_the_allocated_cores(worker_count, cpu_count, data):
    allocation = ResourceAllocation(worker_count, cpu_count, 0)
    busy_count = data.draw(st.integers(1, worker_count))

    thread_count = allocation.count_threads(busy_count)

    assert cpu_count <= thread_count <= worker_count * cpu_count // busy_count
