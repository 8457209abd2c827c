"""Fit a sweep into its time budget: first the search, then the finalists.

Plans follow measured throughput. Each run also gets a deadline, in case the estimate is wrong.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.config import RunConfig, TrainingConfig
from tasks.common.formatting import format_duration
from tasks.config.schema import Settings
from tasks.planning.allocation import ResourceAllocation
from tasks.planning.estimator import RuntimeEstimator, compute_finish_times
from tasks.planning.time_budget import TimeBudget
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec

SEARCH_TIME_FRACTION = 0.35  # of the time for training; the finalists get the rest
MIN_SEED_COUNT = 2  # with one seed, no difference can be told from noise
TARGET_UTILIZATION = 0.9  # plans fill this fraction of their time, so deadlines seldom bind
PRUNED_COST_FRACTION = 0.7  # the mean cost of a trial under ASHA, relative to a complete one
MIN_TRIAL_FRACTION = 0.4  # below this fraction of their length, run fewer trials instead
PREFERRED_FINALIST_FRACTION = 0.75  # below this fraction, drop seeds and finalists first
MIN_DURATION_FRACTION = 1e-4


@dataclass(frozen=True)
class SearchPlan:
    """The length of one network's trials, and the end of its search."""

    epochs: int
    passes: float
    end_seconds: float  # since the start of the budget

    def to_dict(self) -> dict[str, float]:
        """Serialize the plan for the flow's state."""
        return {"epochs": self.epochs, "passes": self.passes, "end": self.end_seconds}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "SearchPlan":
        """Deserialize the output of `to_dict`."""
        return cls(data["epochs"], data["passes"], data["end"])


@dataclass(frozen=True)
class FinalistPlan:
    """How many of each network's trials are trained again, with how many seeds, and how long."""

    finalist_count: int
    seed_count: int
    duration_fractions: dict[str, float]  # of each network's full length

    def to_dict(self) -> dict[str, Any]:
        """Serialize the plan for the flow's state."""
        return {
            "finalists": self.finalist_count,
            "seeds": self.seed_count,
            "duration_fractions": self.duration_fractions,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "FinalistPlan":
        """Deserialize the output of `to_dict`."""
        return cls(data["finalists"], data["seeds"], data["duration_fractions"])


@dataclass(frozen=True)
class ExecutionPlan:
    """What a sweep decides before its first trial."""

    allocation: ResourceAllocation
    estimator: RuntimeEstimator
    budget: TimeBudget
    searches: dict[str, SearchPlan]  # by network


def validate_budget(settings: Settings, estimator: RuntimeEstimator, budget: TimeBudget) -> None:
    """Reject a budget that one trial and one finalist a network would overrun at any length."""
    seed_count = min(MIN_SEED_COUNT, len(settings.sweep.seeds))
    shortest_configs = {
        name: config.training.scale_duration(MIN_DURATION_FRACTION)
        for name, config in settings.run_configs.items()
    }.items()
    shortest_runs = list(starmap(estimator.estimate_run_seconds, shortest_configs))
    shortest_trials = starmap(estimator.estimate_trial_seconds, shortest_configs)
    search_seconds = estimator.startup_seconds + sum(shortest_trials)
    finalist_seconds = estimator.estimate_makespan(shortest_runs * seed_count)
    available_seconds = _get_training_seconds(estimator, budget, seed_count)
    missing_seconds = search_seconds + finalist_seconds - available_seconds
    if missing_seconds > 0:
        sufficient_minutes = math.ceil(1.2 * (budget.total_seconds + missing_seconds) / 60)
        raise PlantlabError(
            f"A budget of {format_duration(budget.total_seconds)} is too short for these photos "
            f"and networks on this hardware; give {sufficient_minutes}m or more, or choose a "
            "smaller preset."
        )


def plan_searches(
    settings: Settings, estimator: RuntimeEstimator, budget: TimeBudget
) -> dict[str, SearchPlan]:
    """Plan each network's search.

    Networks get equal parts of the search time in turn, plus what earlier ones leave. If all
    trials can run at once, each network gets the whole search time.
    """
    sweep = settings.sweep
    seed_count = min(MIN_SEED_COUNT, len(sweep.seeds))
    startup_seconds = estimator.startup_seconds
    training_seconds = _get_training_seconds(estimator, budget, seed_count) - startup_seconds
    search_seconds = SEARCH_TIME_FRACTION * training_seconds
    offset_seconds = budget.elapsed_seconds + startup_seconds
    network_count = len(settings.run_configs)
    is_concurrent = estimator.concurrent_runs >= sweep.trials * network_count
    round_count = _count_trial_rounds(sweep.trials, estimator)

    plans = {}
    start = 0.0
    for position, (network, config) in enumerate(settings.run_configs.items(), start=1):
        end = search_seconds if is_concurrent else search_seconds * position / network_count
        estimate_seconds = partial(estimator.estimate_trial_seconds, network)
        full_trial = config.training.scale_duration(sweep.trial_share)
        trial = _shorten_trial(full_trial, estimate_seconds, round_count, end - start)
        plans[network] = SearchPlan(trial.epochs, trial.passes, offset_seconds + end)
        if not is_concurrent:
            start = min(end, start + estimate_seconds(trial) * round_count)
    return plans


def plan_finalists(
    settings: Settings, plan: ExecutionPlan, ranked_trials: dict[str, list[RunResult]]
) -> FinalistPlan:
    """Plan the finalists. If time is short, drop seeds down to two, then finalists, then length."""
    estimator = plan.estimator
    full_seconds = {
        network: estimator.estimate_run_seconds(network, settings.run_configs[network].training)
        for network in ranked_trials
    }

    def create_plan(finalist_count: int, seed_count: int, fraction: float) -> FinalistPlan:
        # Runs are cut to equal durations, so that a slow network does not shorten a fast one.
        run_seconds = fraction * max(full_seconds.values())
        fractions = {name: min(1, run_seconds / full) for name, full in full_seconds.items()}
        return FinalistPlan(finalist_count, seed_count, fractions)

    def does_fit(finalist_count: int, seed_count: int, fraction: float) -> bool:
        candidate = create_plan(finalist_count, seed_count, fraction)
        runs = _list_finalist_runs(settings, estimator, candidate, ranked_trials)
        required_seconds = estimator.estimate_makespan(seconds for _, seconds in runs)
        available = _get_training_seconds(estimator, plan.budget, finalist_count * seed_count)
        return required_seconds <= TARGET_UTILIZATION * available

    max_finalists = min(settings.sweep.finalists, max(map(len, ranked_trials.values())))
    max_seeds = len(settings.sweep.seeds)
    min_seeds = min(max_seeds, MIN_SEED_COUNT)
    options = [(max_finalists, count) for count in range(max_seeds, min_seeds, -1)]
    options += [(count, min_seeds) for count in range(max_finalists, 0, -1)]
    fractions = {option: _find_max_fraction(partial(does_fit, *option)) for option in options}
    # Among equals `max` returns the first, which has the most runs.
    chosen = max(options, key=lambda option: min(fractions[option], PREFERRED_FINALIST_FRACTION))
    return create_plan(*chosen, fractions[chosen])


def schedule_finalists(
    settings: Settings,
    plan: ExecutionPlan,
    finalist_plan: FinalistPlan,
    ranked_trials: dict[str, list[RunResult]],
    get_remaining_fraction: Callable[[RunSpec], float],
) -> list[RunSpec]:
    """Return the finalists' specs with their deadlines, in the order in which they start.

    `get_remaining_fraction` gives the part of a run that a resumed sweep still has to train.
    """
    estimator = plan.estimator
    runs = _list_finalist_runs(settings, estimator, finalist_plan, ranked_trials)
    durations = [seconds * get_remaining_fraction(spec) for spec, seconds in runs]
    finish_times = compute_finish_times(durations, estimator.concurrent_runs)
    finish_times = [max(seconds, MIN_DURATION_FRACTION) for seconds in finish_times]
    # A run may use the slack of those before it, and never that of those after it.
    runs_per_network = finalist_plan.finalist_count * finalist_plan.seed_count
    scale = _get_training_seconds(estimator, plan.budget, runs_per_network) / max(finish_times)
    start_time = plan.budget.start_time + plan.budget.elapsed_seconds + estimator.startup_seconds
    return [
        replace(spec, deadline=start_time + scale * finish_time)
        for (spec, _), finish_time in zip(runs, finish_times, strict=True)
    ]


def estimate_sweep_seconds(settings: Settings, plan: ExecutionPlan) -> float:
    """Estimate the time that a sweep has left before its search."""
    estimator = plan.estimator
    sweep = settings.sweep
    runs_per_network = sweep.max_finalist_runs // len(settings.run_configs)
    trial_seconds = 0.0
    finalist_seconds = []
    for network, config in settings.run_configs.items():
        search = plan.searches[network]
        trial = replace(config.training, epochs=search.epochs, passes=search.passes)
        trial_seconds += estimator.estimate_trial_seconds(network, trial)
        run_seconds = estimator.estimate_run_seconds(network, config.training)
        finalist_seconds += [run_seconds] * runs_per_network
    seconds = _count_trial_rounds(sweep.trials, estimator) * trial_seconds
    seconds += estimator.estimate_makespan(sorted(finalist_seconds, reverse=True))
    seconds += estimator.estimate_finalization_seconds(runs_per_network)
    return min(seconds + 2 * estimator.startup_seconds, plan.budget.remaining_seconds)


def estimate_finalist_seconds(
    plan: ExecutionPlan,
    specs: list[RunSpec],
    get_remaining_fraction: Callable[[RunSpec], float],
) -> float:
    """Estimate the time that a sweep has left before it trains the finalists `specs`."""
    estimator = plan.estimator
    seconds = estimator.startup_seconds + estimator.estimate_makespan(
        get_remaining_fraction(spec)
        * estimator.estimate_run_seconds(spec.config.network, spec.config.training)
        for spec in specs
    )
    seconds += estimator.estimate_finalization_seconds(math.ceil(len(specs) / len(plan.searches)))
    return min(seconds, plan.budget.remaining_seconds)


def _count_trial_rounds(trial_count: int, estimator: RuntimeEstimator) -> float:
    """Return the duration of one network's search, in units of a complete trial."""
    return max(1.0, PRUNED_COST_FRACTION * trial_count / estimator.concurrent_runs)


def _get_training_seconds(
    estimator: RuntimeEstimator, budget: TimeBudget, runs_per_network: int
) -> float:
    """Return the time that remains for training, if the finalists' workers started now."""
    finalization_seconds = estimator.estimate_finalization_seconds(runs_per_network)
    return budget.remaining_seconds - estimator.startup_seconds - finalization_seconds


def _shorten_trial(
    trial: TrainingConfig,
    estimate_seconds: Callable[[TrainingConfig], float],
    round_count: float,
    available_seconds: float,
) -> TrainingConfig:
    """Shorten `trial` so that `round_count` of them fit, within limits, and at least one does."""

    def find_fraction(limit_seconds: float) -> float:
        target_seconds = TARGET_UTILIZATION * limit_seconds
        return _find_max_fraction(
            lambda fraction: estimate_seconds(trial.scale_duration(fraction)) <= target_seconds
        )

    preferred_fraction = max(find_fraction(available_seconds / round_count), MIN_TRIAL_FRACTION)
    return trial.scale_duration(min(preferred_fraction, find_fraction(available_seconds)))


def _list_finalist_runs(
    settings: Settings,
    estimator: RuntimeEstimator,
    finalist_plan: FinalistPlan,
    ranked_trials: dict[str, list[RunResult]],
) -> list[tuple[RunSpec, float]]:
    """Return each run with its estimated seconds, longest first so that workers end together."""
    runs = []
    for network, trials in ranked_trials.items():
        full_config = settings.run_configs[network]
        training = full_config.training.scale_duration(finalist_plan.duration_fractions[network])
        config: RunConfig = replace(full_config, training=training)
        for trial in trials[: finalist_plan.finalist_count]:
            for seed in settings.sweep.seeds[: finalist_plan.seed_count]:
                seed_config = config.apply_overrides(**trial.spec.hyperparameters, seed=seed)
                spec = replace(trial.spec, stage="confirm", config=seed_config, is_head_only=False)
                seconds = estimator.estimate_run_seconds(network, seed_config.training, trial)
                runs.append((spec, seconds))
    return sorted(runs, key=lambda run: -run[1])


def _find_max_fraction(does_fit: Callable[[float], bool]) -> float:
    """Bisect for the largest fraction up to 1 that fits; `MIN_DURATION_FRACTION` if none does."""
    if does_fit(1.0):
        return 1.0
    low = MIN_DURATION_FRACTION
    high = 1.0
    while high / low > 1.02:
        middle = math.sqrt(low * high)
        if does_fit(middle):
            low = middle
        else:
            high = middle
    return low
