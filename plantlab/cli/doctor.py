"""The command that checks this machine, the cluster and the services."""

import os
from typing import Annotated

from typer import Argument, Option, Typer

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace

app = Typer()

DEFAULT_TIMEOUT_SECONDS = 120


@app.command("doctor")
def run_doctor(
    check_names: Annotated[
        list[str] | None,
        Argument(metavar="[CHECK]...", help="Names from the report; by default all."),
    ] = None,
    timeout_seconds: Annotated[
        int, Option("--timeout", min=1, max=86400, help="Seconds to wait for each result.")
    ] = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Check the GPUs, Ray, the DVC remote, MLflow and Prefect, and name each failure's remedy."""
    from tasks.diagnostics.results import CheckContext, Status
    from tasks.diagnostics.runner import run_checks, select_checks

    checks = select_checks(check_names or [])
    context = CheckContext(_find_optional_workspace(), timeout_seconds)
    name_width = max(len(check.name) for check in checks)
    failed_names = []
    for check, result in run_checks(checks, context):
        subject = f"{result.subject}: " if result.subject else ""
        line = f"{result.status:<4}  {check.name:<{name_width}}  {subject}{result.message}"
        print(line, flush=True)
        if result.status is Status.FAILED and check.name not in failed_names:
            failed_names.append(check.name)
    if failed_names:
        raise PlantlabError(
            f"{len(failed_names)} of {len(checks)} checks failed. To repeat them, run "
            f"`plantlab doctor {' '.join(failed_names)}`."
        )


def _find_optional_workspace() -> Workspace | None:
    """Return None outside a workspace. An invalid `PLANTLAB_WORKSPACE` is still an error."""
    try:
        return Workspace.find()
    except PlantlabError:
        if os.environ.get(WORKSPACE_VARIABLE):
            raise
        return None
