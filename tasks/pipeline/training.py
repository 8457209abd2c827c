"""Full-length training: a sweep's finalists over several seeds, or a single run."""

import logging
from dataclasses import replace
from functools import partial

from filelock import FileLock

from tasks.common.progress import set_remaining_seconds
from tasks.pipeline.continuation import save_best_hyperparameters
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.planning import extend_plan_to_new_nodes
from tasks.pipeline.session import FlowSession
from tasks.planning.budget import (
    ExecutionPlan,
    FinalistPlan,
    estimate_finalist_seconds,
    plan_finalists,
    schedule_finalists,
)
from tasks.runs.checkpoints import migrate_checkpoint
from tasks.runs.ranking import Finalist, rank_finalists, rank_trials
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec, Teacher, WarmStart
from tasks.runs.state_store import FlowStateStore

logger = logging.getLogger(__name__)


@pipeline_task
def train_finalists(
    session: FlowSession, plan: ExecutionPlan, trials: list[RunResult]
) -> list[Finalist]:
    """Train each network's best `trials` again with several seeds, and rank them on validation."""
    settings = session.settings
    state_store = session.state_store
    plan = extend_plan_to_new_nodes(session, plan)
    ranked_trials = rank_trials(trials)
    if "finalist_plan" in state_store.metadata:  # a resumed sweep's runs must stay comparable
        finalist_plan = FinalistPlan.from_dict(state_store.metadata["finalist_plan"])
        # A network whose trials had all failed can have a successful one in an extension.
        fractions = dict.fromkeys(ranked_trials, 1.0) | finalist_plan.duration_fractions
        finalist_plan = replace(finalist_plan, duration_fractions=fractions)
    else:
        finalist_plan = plan_finalists(settings, plan, ranked_trials)
        state_store.update_metadata(finalist_plan=finalist_plan.to_dict())

    fractions = finalist_plan.duration_fractions
    max_finalists = min(settings.sweep.finalists, max(map(len, ranked_trials.values())))
    is_reduced = (
        finalist_plan.finalist_count < max_finalists
        or finalist_plan.seed_count < len(settings.sweep.seeds)
        or min(fractions.values()) < 1
    )
    logger.info(
        "Training each network's best %d again with %d seeds: %s of full length%s.",
        finalist_plan.finalist_count,
        finalist_plan.seed_count,
        ", ".join(f"{network} at {fraction:.0%}" for network, fraction in fractions.items()),
        ", as the budget allows" if is_reduced else "",
    )
    get_remaining_fraction = partial(_get_remaining_fraction, state_store)
    selected_trials = _select_trials(state_store, ranked_trials, finalist_plan.finalist_count)
    finalist_plan = replace(finalist_plan, finalist_count=max(map(len, selected_trials.values())))
    specs = schedule_finalists(
        settings, plan, finalist_plan, selected_trials, get_remaining_fraction
    )
    set_remaining_seconds(estimate_finalist_seconds(plan, specs, get_remaining_fraction))
    session.executor.set_allocation(plan.allocation)
    finalists = _train_and_rank(session, specs)
    runs_per_network = finalist_plan.finalist_count * finalist_plan.seed_count
    set_remaining_seconds(plan.estimator.estimate_finalization_seconds(runs_per_network))
    save_best_hyperparameters(state_store, finalists, ranked_trials)
    return finalists


@pipeline_task
def train_single_run(
    session: FlowSession, warm_start: WarmStart | None = None, teacher: Teacher | None = None
) -> list[Finalist]:
    """Train the session's one network. An interrupted identical run resumes from its checkpoint."""
    (config,) = session.settings.run_configs.values()
    spec = RunSpec(
        "single",
        config,
        session.manifest.id,
        flow_key=session.state_store.flow_key,
        warm_start=warm_start,
        teacher=teacher,
    )
    # Identical runs share one checkpoint, so they must not train at the same time.
    with FileLock(session.workspace.get_state_directory("locks") / spec.run_key):
        migrate_checkpoint(session.artifact_store, spec)
        if session.artifact_store.exists(spec.checkpoint_key):
            logger.info("Resuming an interrupted run with these settings from its last epoch.")
        return _train_and_rank(session, [spec])


def _select_trials(
    state_store: FlowStateStore, ranked_trials: dict[str, list[RunResult]], count: int
) -> dict[str, list[RunResult]]:
    """Return each network's best `count` trials, and those that an extension has displaced."""
    earlier_finalists = {
        (run.network, run.trial_number) for run in state_store.list_runs() if run.stage == "confirm"
    }
    return {
        network: [
            trial
            for rank, trial in enumerate(trials)
            if rank < count or (network, trial.spec.trial_number) in earlier_finalists
        ]
        for network, trials in ranked_trials.items()
    }


def _train_and_rank(session: FlowSession, specs: list[RunSpec]) -> list[Finalist]:
    runs = session.executor.train_runs(specs)
    session.run_logger.flush()  # registration needs each run's `mlflow_run_id`
    return rank_finalists(runs, session.run_logger.score_validation)


def _get_remaining_fraction(state_store: FlowStateStore, spec: RunSpec) -> float:
    run = state_store.load_run(spec) or RunResult(spec)
    return 0.0 if run.has_ended else 1 - len(run.history) / spec.config.training.epochs
