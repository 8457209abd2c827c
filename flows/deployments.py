"""The runner that `plantlab up` starts: it registers the deployments and executes their runs."""

import asyncio
import socket
import sys
from typing import Any

from prefect.events import DeploymentEventTrigger
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings_without_code
from tasks.services.deployment_names import DeploymentNames
from tasks.services.launcher import RUNNER_READY_MESSAGE

POLL_INTERVAL_SECONDS = 2


async def register_deployments(
    runner: Runner, workspace: Workspace, names: DeploymentNames
) -> None:
    """Create or update the workspace's deployments, and add them to `runner`."""
    # Imported here, since each run's spawned process imports this module again, and an idle
    # inbox poll must not load torch and Ray.
    from flows.retrain import retrain
    from flows.study import study
    from flows.sweep import sweep

    common_options: dict[str, Any] = {
        "entrypoint_type": EntrypointType.MODULE_PATH,
        "description": f"Runs in {workspace.root} on {socket.gethostname()}.",
    }
    await runner.aadd_flow(sweep, name=names.get_name("sweep"), **common_options)
    await runner.aadd_flow(study, name=names.get_name("study"), **common_options)
    retrain_config = load_settings_without_code(workspace.params_path).retrain
    schedules = []
    if retrain_config.schedule:
        schedules.append(Cron(retrain_config.schedule, timezone=retrain_config.timezone))
    await runner.aadd_flow(
        retrain,
        name=names.get_name("retrain"),
        schedules=schedules,
        paused=False,  # `down` pauses it
        triggers=[DeploymentEventTrigger(expect={names.trigger_event})],
        **common_options,
    )


async def serve_deployments(names: DeploymentNames) -> None:
    """Register the deployments, and execute their runs until this process is terminated."""
    # One run at a time, since a sweep uses all available hardware.
    runner = Runner(name="plantlab", limit=1, query_seconds=POLL_INTERVAL_SECONDS)
    await register_deployments(runner, Workspace.find(), names)
    print(RUNNER_READY_MESSAGE, flush=True)
    await runner.start()


if __name__ == "__main__":
    asyncio.run(serve_deployments(DeploymentNames(*sys.argv[1:])))
