"""List the checks, and run them so that one's failure, crash or timeout affects no other.

This module imports no large library: a check that cannot import one fails like any other.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from plantmodels.common.errors import PlantlabError, format_suggestion
from tasks.diagnostics.isolation import IsolatedCallError, IsolatedProcess
from tasks.diagnostics.redaction import redact_credentials
from tasks.diagnostics.results import CheckContext, CheckResult, Status
from tasks.services.processes import terminate_children_on_exit


@dataclass(frozen=True)
class Check:
    """A generator function that takes a `CheckContext` and yields `CheckResult`s.

    Attributes:
        function_name: Has the form `module:function`.
        remedy: For a timeout, a crash, or an exception other than `PlantlabError`.
    """

    name: str
    function_name: str
    remedy: str


GPU_REMEDY = "check `nvidia-smi` and, for Xid errors, `dmesg`"
CHECKS = (
    Check(
        "driver",
        "tasks.diagnostics.gpu_checks:check_driver",
        f"{GPU_REMEDY}; if torch cannot be imported, run `make install`",
    ),
    Check("architectures", "tasks.diagnostics.gpu_checks:check_architectures", GPU_REMEDY),
    Check(
        "bf16",
        "tasks.diagnostics.gpu_checks:check_bf16",
        "check that `nvidia-smi` shows free memory, or set train.precision=float32",
    ),
    Check(
        "triton",
        "tasks.diagnostics.gpu_checks:check_triton",
        "check that gcc (or CC) can link libcuda.so.1, and that Triton is the version that torch "
        "requires",
    ),
    Check(
        "peer-access",
        "tasks.diagnostics.interconnect_checks:check_peer_access",
        "disable PCIe ACS and IOMMU translation on this host, or set NCCL_P2P_DISABLE=1",
    ),
    Check("nccl", "tasks.diagnostics.interconnect_checks:check_nccl", GPU_REMEDY),
    Check(
        "settings",
        "tasks.diagnostics.workspace_checks:check_settings",
        "correct params.yaml",
    ),
    Check(
        "dvc-remote",
        "tasks.diagnostics.workspace_checks:check_dvc_remote",
        "check the remote's address in `dvc remote list`, and the network path to it",
    ),
    Check(
        "ray",
        "tasks.diagnostics.ray_checks:check_ray",
        "check `ray status`, RAY_ADDRESS and RAY_AUTH_TOKEN if a cluster is set, and the logs in "
        "Ray's temporary directory (/tmp/ray by default)",
    ),
    Check(
        "mlflow",
        "tasks.diagnostics.mlflow_checks:check_mlflow",
        "check MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI, or unset them to use the workspace's "
        "own database",
    ),
    Check(
        "prefect",
        "tasks.diagnostics.prefect_checks:check_prefect",
        "check the server that `prefect config view` names, or unset PREFECT_API_URL to use the "
        "workspace's own",
    ),
)


def select_checks(names: Iterable[str]) -> list[Check]:
    """Return the checks in `names`, or all checks if it is empty."""
    requested_names = set(names)
    known_names = [check.name for check in CHECKS]
    for name in sorted(requested_names.difference(known_names)):
        raise PlantlabError(f"There is no check '{name}'; {format_suggestion(name, known_names)}")
    return [check for check in CHECKS if not requested_names or check.name in requested_names]


def run_checks(
    checks: Iterable[Check], context: CheckContext
) -> Iterator[tuple[Check, CheckResult]]:
    """Yield each result as it arrives, on one line and without credentials.

    The checks share a subprocess, so that each library is imported once. A failure replaces the
    subprocess, since a CUDA error persists in the process that had it.
    """
    process = None
    try:
        for check in checks:
            if process is None:
                with terminate_children_on_exit():
                    process = IsolatedProcess()
            has_failed = False
            for result in _run_check(check, context, process):
                has_failed |= result.status is Status.FAILED
                yield check, replace(result, message=redact_credentials(result.message))
            if has_failed:
                process.close()
                process = None
    finally:
        if process:
            process.close()


def _run_check(
    check: Check, context: CheckContext, process: IsolatedProcess
) -> Iterator[CheckResult]:
    process.submit_call(check.function_name, context)
    try:
        yield from process.receive_values(context.timeout_seconds)
    except PlantlabError as error:
        yield CheckResult(Status.FAILED, str(error))
    except IsolatedCallError as error:
        yield CheckResult(Status.FAILED, f"The check did not finish ({error}); {check.remedy}.")
