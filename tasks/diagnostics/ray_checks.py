"""Check each node of the cluster at `RAY_ADDRESS`, or else that a local cluster starts."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plantmodels.common.errors import PlantlabError
from tasks.common.environment import has_external_ray_cluster
from tasks.common.formatting import get_last_traceback_line
from tasks.diagnostics.node_inspection import NodeExpectation, get_package_versions, inspect_node
from tasks.diagnostics.results import CheckContext, CheckResult, Status
from tasks.diagnostics.store_probe import open_store_probe
from tasks.execution.cluster import connect_to_ray
from tasks.planning.allocation import NodeResources

# The inspection reserves nothing, so that it also runs on a busy node, and yet sees every GPU.
INSPECTION_VARIABLES = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def check_ray(context: CheckContext) -> Iterator[CheckResult]:
    """Connect to Ray as a flow does, and run a task on each node."""
    with ExitStack() as stack:
        home_directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(connect_to_ray(Path(home_directory)))
        resources = _format_resources(ray.cluster_resources())
        if not has_external_ray_cluster():
            ray.get(ray.remote(num_cpus=0)(get_package_versions).remote())
            message = f"A local cluster with {resources} starts and runs a task."
            yield CheckResult(Status.PASSED, message)
            return

        yield CheckResult(Status.PASSED, f"Joined the cluster, which has {resources}.")
        verify_store = None
        if context.workspace:
            try:
                verify_store = stack.enter_context(open_store_probe(context.workspace))
            except PlantlabError as error:
                yield CheckResult(Status.FAILED, str(error), "dataset store")
        yield from inspect_nodes(verify_store, context.inner_timeout_seconds)


def inspect_nodes(
    verify_store: Callable[[], None] | None, timeout_seconds: float
) -> Iterator[CheckResult]:
    """Inspect all live nodes concurrently, and yield a result for each."""
    versions = get_package_versions()
    # With `max_calls=1` the worker exits, which frees its CUDA contexts.
    remote_function = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(inspect_node)
    calls = {}
    for node in ray.nodes():
        if not node["Alive"]:
            continue
        resources = node["Resources"]
        subject = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        if not (resources.get("CPU") or resources.get("GPU")):
            yield CheckResult(Status.SKIPPED, "It has no CPUs or GPUs, so runs no worker.", subject)
            continue
        expectation = NodeExpectation(versions, int(resources.get("GPU", 0)), verify_store)
        calls[subject] = remote_function.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            runtime_env={"env_vars": INSPECTION_VARIABLES},
        ).remote(expectation)

    deadline = time.monotonic() + timeout_seconds
    for subject, call in sorted(calls.items()):
        try:
            result = ray.get(call, timeout=max(0, deadline - time.monotonic()))
        except GetTimeoutError:
            ray.cancel(call, force=True)
            message = (
                f"No result within {timeout_seconds:g} s; check `nvidia-smi` there, its network "
                "path to the DVC remote, and its logs in /tmp/ray."
            )
            result = CheckResult(Status.FAILED, message)
        except RayError as error:
            message = (
                f"A task failed there ({get_last_traceback_line(str(error))}); install the "
                "driver's environment there, and check its logs in /tmp/ray."
            )
            result = CheckResult(Status.FAILED, message)
        yield CheckResult(result.status, result.message, subject)


def _format_resources(resources: NodeResources) -> str:
    return f"{resources.get('CPU', 0):g} CPU(s) and {resources.get('GPU', 0):g} GPU(s)"
