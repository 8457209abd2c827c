"""Run the sweep and train flows in this process.

Each function validates its input, and imports its flow before it waits for the Prefect server, so
that importing torch and MLflow overlaps the start of a temporary server.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from plantlab.workspaces import (
    Location,
    Overrides,
    WorkspaceLike,
    format_overrides,
    open_workspace,
    resolve_location,
)
from plantmodels.common.errors import PlantlabError
from tasks.common.environment import override_variables
from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace

if TYPE_CHECKING:
    from tasks.config.schema import Settings
    from tasks.services.prefect_server import PrefectConnection

logger = logging.getLogger(__name__)

DEFAULT_NETWORK = "ea-hfa"


@dataclass(frozen=True)
class TrainingResult:
    """The winner of a sweep, or the model of `train_model`."""

    version: int  # in the registry; `load_model` takes it
    is_champion: bool  # false if the gate kept another version, or none
    run_id: str  # of the MLflow parent run
    metrics: dict[str, float]  # such as `test_accuracy` and `test_macro_f1`


def run_sweep(
    workspace: WorkspaceLike = None,
    *,
    data: Location | None = None,
    preset: str | None = None,
    budget: str | None = None,
    overrides: Overrides = (),
    resume: bool = False,
    extend: int = 0,
) -> TrainingResult:
    """Search each network's hyperparameters, and register and gate the best, as `plantlab sweep`.

    Args:
        data: Photos to add first: a directory, an archive or an s3:// prefix.
        preset: A preset in params.yaml, such as `quick`.
        budget: A time limit for the whole sweep, such as `30m`.
        overrides: Settings to change, such as `{"train.epochs": 3}`.
        resume: Continue the latest interrupted sweep.
        extend: Add this many trials for each network to the latest finished sweep.
    """
    start_time = time.time()  # the budget includes the imports
    from tasks.pipeline.resume import SweepRequest, resolve_request
    from tasks.planning.time_budget import command_start_time

    workspace = open_workspace(workspace)
    overrides = format_overrides(overrides)
    source = resolve_location(data)
    request = SweepRequest.from_arguments(Path.cwd(), source, preset, budget, overrides)
    request = resolve_request(workspace, request, resume, extend)
    if resume and not request.resumed_flow_id:
        logger.info("No sweep here is interrupted, so this one starts afresh.")
    with prepare_flow_run(workspace, request.load_settings(workspace), source) as server:
        from flows.sweep import sweep

        server.wait_until_ready()
        token = command_start_time.set(start_time)
        try:
            run_id = sweep(source, preset, budget, overrides, resume, extend)
        finally:
            command_start_time.reset(token)
    return _load_training_result(workspace, run_id)


def train_model(
    workspace: WorkspaceLike = None,
    network: str | None = None,
    *,
    data: Location | None = None,
    preset: str | None = None,
    overrides: Overrides = (),
    from_model: str | int | None = None,
) -> TrainingResult:
    """Train one network once, and register and gate it, as `plantlab train`.

    Args:
        network: `ea-hfa` (the default), `pltransformer`, a timm name, or `module:factory`.
        data: Photos to add first: a directory, an archive or an s3:// prefix.
        preset: A preset in params.yaml, such as `quick`.
        overrides: Settings to change, such as `{"train.epochs": 3}`.
        from_model: An alias or a version number, whose settings and dataset version to repeat.
    """
    from tasks.config.loader import load_settings

    if from_model and (network or data or preset):
        raise PlantlabError(
            "--from takes the network, settings and photos of that version; leave out --model, "
            "--data and --preset, and change a setting with --set."
        )
    network = network or DEFAULT_NETWORK
    workspace = open_workspace(workspace)
    overrides = format_overrides(overrides)
    settings = load_settings(workspace.params_path, preset, overrides, network=network)
    source = resolve_location(data)
    with prepare_flow_run(workspace, settings, source) as server:
        from flows.train import train

        server.wait_until_ready()
        run_id = train(network, source, preset, overrides, str(from_model) if from_model else None)
    return _load_training_result(workspace, run_id)


@contextmanager
def prepare_flow_run(
    workspace: Workspace, settings: "Settings", source: str | None
) -> Iterator["PrefectConnection"]:
    """Select the workspace and the Prefect server, and reject invalid input before any flow run."""
    from tasks.pipeline.preflight import check_source, validate_networks
    from tasks.services.prefect_server import prepare_prefect_server

    check_source(workspace, settings, source)
    with (
        override_variables({WORKSPACE_VARIABLE: str(workspace.root)}),
        prepare_prefect_server(workspace) as server,
    ):
        validate_networks(settings)  # imports torch
        yield server


def _load_training_result(workspace: Workspace, run_id: str) -> TrainingResult:
    from tasks.pipeline.results import WINNER_VERSION_TAG
    from tasks.registry.model_registry import CHAMPION, open_registry

    registry = open_registry(workspace)
    run_data = registry.client.get_run(run_id).data
    version = run_data.tags[WINNER_VERSION_TAG]
    is_champion = registry.get_aliases().get(CHAMPION) == version
    return TrainingResult(int(version), is_champion, run_id, dict(run_data.metrics))
