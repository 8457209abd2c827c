"""Inspect one node of a Ray cluster.

This runs in a Ray worker. It imports torch late, so that a node with a missing or incompatible
library still reports its versions.
"""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.diagnostics.redaction import redact_credentials
from tasks.diagnostics.results import CheckResult, Status

# The libraries that determine what a worker computes, or whose objects the driver sends to it.
WORKER_PACKAGES = (
    "boto3",
    "numpy",
    "pillow",
    "pillow-heif",
    "pyarrow",
    "ray",
    "safetensors",
    "timm",
    "torch",
    "torchvision",
)


@dataclass(frozen=True)
class NodeExpectation:
    """What the driver expects of a node.

    Attributes:
        versions: The driver's result of `get_package_versions`.
        gpu_count: The GPUs that the node has declared to Ray.
        verify_store: Raises unless the node can use the dataset store. None if there is no store.
    """

    versions: Mapping[str, str]
    gpu_count: int
    verify_store: Callable[[], None] | None


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python and `WORKER_PACKAGES`, without build labels such as `+cpu`."""
    versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for name in WORKER_PACKAGES:
        try:
            versions[name] = metadata.version(name).partition("+")[0]
        except metadata.PackageNotFoundError:
            versions[name] = "missing"
    return versions


def inspect_node(expectation: NodeExpectation) -> CheckResult:
    """Return one result for this node's versions, GPUs and access to the dataset store."""
    inspections = {
        "versions": partial(_inspect_versions, expectation.versions),
        "GPUs": partial(_inspect_gpus, expectation.gpu_count),
        "dataset store": partial(_inspect_store, expectation.verify_store),
    }
    results = []
    for name, inspect in inspections.items():
        try:
            results.append(inspect())
        except Exception as error:
            message = (
                f"Checking its {name} failed ({format_error(error)}); install the driver's "
                "environment there."
            )
            results.append(CheckResult(Status.FAILED, message))
    statuses = {result.status for result in results}
    status = next(
        (status for status in (Status.FAILED, Status.WARNING) if status in statuses), Status.PASSED
    )
    # The node's credentials may differ from the driver's, which alone the runner knows.
    message = redact_credentials(" ".join(result.message for result in results))
    return CheckResult(status, message)


def _inspect_versions(expected_versions: Mapping[str, str]) -> CheckResult:
    differences = [
        f"{name} is {version} (driver: {expected_versions[name]})"
        for name, version in get_package_versions().items()
        if version != expected_versions[name]
    ]
    if differences:
        message = f"{', '.join(differences)}; install the driver's versions there."
        return CheckResult(Status.FAILED, message)
    return CheckResult(Status.PASSED, "Versions match.")


def _inspect_gpus(declared_count: int) -> CheckResult:
    import torch

    from tasks.diagnostics.gpu_checks import diagnose_driver, diagnose_gpu_kernels

    visible_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not declared_count:
        if visible_count:
            message = "It has a GPU but declares none; to use it, run `ray start --num-gpus N`."
            return CheckResult(Status.WARNING, message)
        driver_result = diagnose_driver()
        if driver_result.status is Status.SKIPPED:
            return CheckResult(Status.PASSED, "No GPU.")
        return CheckResult(Status.WARNING, driver_result.message)
    if visible_count < declared_count:
        message = f"It declares {declared_count} GPU(s), and torch finds {visible_count}."
        driver_result = diagnose_driver()
        if driver_result.status in (Status.FAILED, Status.WARNING):
            return CheckResult(Status.FAILED, f"{message} {driver_result.message}")
        remedy = "Correct `ray start --num-gpus`, CUDA_VISIBLE_DEVICES or NVIDIA_VISIBLE_DEVICES."
        return CheckResult(Status.FAILED, f"{message} {remedy}")
    for index in range(declared_count):
        cause = diagnose_gpu_kernels(index)
        if cause:
            return CheckResult(Status.FAILED, f"GPU {index}: {cause}.")
    return CheckResult(Status.PASSED, f"{declared_count} GPU(s) run a kernel.")


def _inspect_store(verify_store: Callable[[], None] | None) -> CheckResult:
    if verify_store is None:
        return CheckResult(Status.SKIPPED, "The dataset store was not checked.")
    try:
        verify_store()
    except PlantlabError as error:
        return CheckResult(Status.FAILED, str(error))
    return CheckResult(Status.PASSED, "It reads and writes the dataset store.")
