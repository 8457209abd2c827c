"""Rank trials and finalists. Only validation scores are used here, never test scores."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.significance import is_significantly_better
from tasks.common.formatting import get_last_traceback_line
from tasks.runs.result import RunResult


@dataclass(frozen=True)
class Finalist:
    """One hyperparameter configuration, trained once for each seed."""

    name: str
    runs: list[RunResult]  # those that did not fail
    validation: list[EvaluationResult]  # one for each of `runs`
    failed_seed_count: int = 0
    standing: str = ""  # "best", "tie", "behind", or "unproven" with a single seed

    @property
    def network(self) -> str:
        """The name of the network that was trained."""
        return self.runs[0].spec.config.network

    @property
    def best_run(self) -> RunResult:
        """The seed with the best validation score."""
        return max(self.runs, key=lambda run: run.ranking_key)


def select_successful_runs(runs: list[RunResult]) -> list[RunResult]:
    """Return the runs that did not fail. If all failed, raise an error with the first cause."""
    successful_runs = [run for run in runs if run.status != "failed"]
    if not successful_runs:
        cause = get_last_traceback_line(runs[0].error)
        raise PlantlabError(f"Every run failed; {runs[0].spec.name} was first: {cause}")
    return successful_runs


def rank_trials(trials: list[RunResult]) -> dict[str, list[RunResult]]:
    """Return each network's trials, best first: completed ones, then those pruned latest."""

    def get_sort_key(trial: RunResult) -> tuple[float, ...]:
        epoch_count = math.inf if trial.status == "completed" else len(trial.history)
        return epoch_count, *trial.ranking_key

    ranked_trials = sorted(select_successful_runs(trials), key=get_sort_key, reverse=True)
    return group_by(ranked_trials, lambda trial: trial.spec.config.network)


def rank_finalists(
    runs: list[RunResult], score_validation: Callable[[RunResult], EvaluationResult]
) -> list[Finalist]:
    """Group `runs` by trial, and return the groups best first, by the mean over their seeds."""
    seed_counts = Counter(run.spec.trial_name for run in runs)
    runs_by_trial = group_by(select_successful_runs(runs), lambda run: run.spec.trial_name)
    finalists = [
        Finalist(
            name,
            trial_runs,
            validation=[score_validation(run) for run in trial_runs],
            failed_seed_count=seed_counts[name] - len(trial_runs),
        )
        for name, trial_runs in runs_by_trial.items()
    ]
    leader, *others = sorted(finalists, key=_get_finalist_sort_key, reverse=True)
    others = [
        replace(other, standing=_compare_with_leader(leader, other, comparison_count=len(others)))
        for other in others
    ]
    is_tied = any(other.standing == "tie" for other in others)
    return [replace(leader, standing="tie" if is_tied else "best"), *others]


def _get_finalist_sort_key(finalist: Finalist) -> list[float]:
    # Judged on its surviving seeds alone, an unstable configuration would look too good.
    mean_ranking_key = np.mean([run.ranking_key for run in finalist.runs], axis=0)
    return [-finalist.failed_seed_count, *mean_ranking_key]


def _compare_with_leader(leader: Finalist, other: Finalist, comparison_count: int) -> str:
    if min(len(leader.runs), len(other.runs)) < 2:
        return "unproven"
    is_behind = is_significantly_better(leader.validation, other.validation, comparison_count)
    return "behind" if is_behind else "tie"
