"""The search stage of a sweep."""

import logging

from plantmodels.common.iterables import group_by
from tasks.execution.searcher import NetworkSearcher
from tasks.execution.tune_search import run_tune_search
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.session import FlowSession
from tasks.planning.budget import ExecutionPlan
from tasks.runs.effects import HyperparameterEffect, estimate_effects
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec
from tasks.runs.state_store import parse_hyperparameters
from tasks.tracking.views import TrialsView

logger = logging.getLogger(__name__)


@pipeline_task
def save_trial_views(session: FlowSession) -> dict[str, str]:
    """Save an MLflow view of each network's trials, and return the views' URLs by title.

    This must precede the search, since a chart axis may need an extra parameter on each trial.
    """
    run_logger = session.run_logger
    urls = {}
    for network in session.settings.run_configs:
        view = TrialsView(
            session.tracker,
            run_logger.parent_run_id,
            network,
            session.settings.search_spaces[network],
            session.settings.get_first_trial_hyperparameters(network),
        )
        run_logger.chart_axes[network] = view.chart_axes
        run_logger.enqueue_operation(f"the view of {network}", view.save)
        urls[f"Compare {network} trials"] = view.url
    return urls


@pipeline_task
def search_hyperparameters(session: FlowSession, plan: ExecutionPlan) -> list[RunResult]:
    """Search each network's space with Ray Tune, and return all trials by network and number."""
    state_store = session.state_store
    searchers = [_create_searcher(session, plan, network) for network in plan.searches]
    trials = [run for searcher in searchers for run in searcher.previous_trials if run.has_ended]
    active_searchers = [searcher for searcher in searchers if searcher.has_next_trial()]
    if active_searchers and not state_store.metadata.get("search_complete"):
        for searcher in active_searchers:
            _log_search_plan(searcher)
        session.executor.set_allocation(plan.allocation)
        trials += run_tune_search(active_searchers, session.executor, state_store.directory)
        state_store.update_metadata(search_complete=True)
    networks = list(plan.searches)
    return sorted(
        trials, key=lambda run: (networks.index(run.spec.config.network), run.spec.trial_number)
    )


@pipeline_task
def estimate_search_effects(
    session: FlowSession, trials: list[RunResult]
) -> dict[str, list[HyperparameterEffect]]:
    """Return what each searched hyperparameter did to the scores of `trials`, by network."""
    trials_by_network = group_by(trials, lambda trial: trial.spec.config.network)
    return {
        network: estimate_effects(network_trials, session.settings.search_spaces[network])
        for network, network_trials in trials_by_network.items()
    }


def _log_search_plan(searcher: NetworkSearcher) -> None:
    config = searcher.template.config
    logger.info(
        "Searching %s%s: up to %d trials of %d epochs, each of %g passes over the training photos.",
        config.network,
        " with its head alone" if searcher.template.is_head_only else "",
        searcher.remaining_trial_count,
        config.training.epochs,
        config.training.passes,
    )


def _create_searcher(session: FlowSession, plan: ExecutionPlan, network: str) -> NetworkSearcher:
    settings = session.settings
    state_store = session.state_store
    search = plan.searches[network]
    config = settings.run_configs[network]
    start_size = min(config.training.start_size, settings.sweep.trial_start_size)
    template = RunSpec(
        "search",
        config.apply_overrides(epochs=search.epochs, passes=search.passes, start_size=start_size),
        session.manifest.id,
        flow_key=state_store.flow_key,
        deadline=plan.budget.start_time + search.end_seconds,
        has_format_1_paths=state_store.metadata.get("has_format_1_paths", False),
        has_trial_seeds=state_store.metadata.get("has_trial_seeds", False),
        is_head_only=settings.has_head_only_trials(network),
    )
    previous_specs = [
        template.create_trial(run.trial_number, run.hyperparameters)
        for run in state_store.list_runs()
        if run.stage == "search" and run.network == network
    ]
    trial_seconds = plan.estimator.estimate_trial_seconds(network, template.config.training)
    initial_values = state_store.metadata.get("initial_hyperparameters", {}).get(network, ())
    return NetworkSearcher(
        template,
        settings.search_spaces[network],
        baseline=settings.get_first_trial_hyperparameters(network),
        max_trials=state_store.metadata.get("trial_limits", {}).get(network, settings.sweep.trials),
        planned_trial_count=settings.sweep.trials,
        initial_hyperparameters=list(map(parse_hyperparameters, initial_values)),
        last_start_time=template.deadline - trial_seconds,
        previous_trials=list(
            filter(None, map(session.executor.monitor.restore_run, previous_specs))
        ),
    )
