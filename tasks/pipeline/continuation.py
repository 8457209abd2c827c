"""Build on a finished sweep: extend it, or start a new sweep from its best hyperparameters."""

import logging
import math
from collections import Counter
from dataclasses import replace

from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.planning.budget import SearchPlan
from tasks.runs.ranking import Finalist
from tasks.runs.result import RunResult
from tasks.runs.state_store import FlowStateStore, find_latest_finished_sweep

logger = logging.getLogger(__name__)

MAX_INHERITED_TRIALS = 3  # for each network


def start_extension(state_store: FlowStateStore, settings: Settings, trial_count: int) -> None:
    """Make a finished sweep resumable, with `trial_count` more trials for each network."""
    runs = state_store.list_runs()
    trial_counts = Counter(run.network for run in runs if run.stage == "search")
    state_store.update_metadata(
        finish_time=None,
        search_complete=False,
        trial_limits={name: trial_counts[name] + trial_count for name in settings.run_configs},
        search_plan={
            network: replace(SearchPlan.from_dict(saved), end_seconds=math.inf).to_dict()
            for network, saved in state_store.metadata["search_plan"].items()
        },
        earlier_runs=[run.file_stem for run in runs],
    )
    logger.info("Extending the last sweep, whose %d runs are reused.", len(runs))


def save_best_hyperparameters(
    state_store: FlowStateStore,
    finalists: list[Finalist],
    ranked_trials: dict[str, list[RunResult]],
) -> None:
    """Record each network's finalists and next best trials, for a later sweep to start from."""
    best_hyperparameters = {}
    for network, trials in ranked_trials.items():
        runs = [finalist.best_run for finalist in finalists if finalist.network == network] + trials
        values_by_number = {run.spec.trial_number: run.spec.hyperparameters for run in runs}
        best_hyperparameters[network] = list(values_by_number.values())[:MAX_INHERITED_TRIALS]
    state_store.update_metadata(best_hyperparameters=best_hyperparameters)


def inherit_best_hyperparameters(workspace: Workspace, state_store: FlowStateStore) -> None:
    """Give the new sweep `state_store` the best hyperparameters of the latest finished sweep.

    On the same dataset version it gets that sweep's own initial ones, so that it repeats exactly.
    """
    with FlowStateStore.acquire_abandoned(workspace) as state_stores:
        earlier_store = find_latest_finished_sweep(state_stores)
    if earlier_store is None:
        return
    earlier = earlier_store.metadata
    dataset_version = state_store.metadata["dataset_version"]
    # An overlay's id is `<version>+<overlay>`. Its validation split overlaps the others' tests.
    if "+" in dataset_version + earlier["dataset_version"]:
        return
    initial_hyperparameters = earlier.get("initial_hyperparameters", {})
    if earlier["dataset_version"] != dataset_version:
        initial_hyperparameters = initial_hyperparameters | earlier["best_hyperparameters"]
        logger.info(
            "The search starts from the best trials on dataset version %s.",
            earlier["dataset_version"],
        )
    state_store.update_metadata(initial_hyperparameters=initial_hyperparameters)
