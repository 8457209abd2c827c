"""Propose one network's trials, through Optuna's ask-and-tell interface."""

import math
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from scipy.stats.qmc import LatinHypercube

from plantmodels.common.errors import PlantlabError
from tasks.config.search_space import Range, SearchSpace, is_within_space
from tasks.execution.messages import TrainingRequest
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec

Hyperparameters = dict[str, Any]
OptunaParams = dict[str, Any]  # a choice is its index, since Optuna cannot store a tuple
Dimension = Range | tuple[Any, ...]

BASELINE_TRIAL_NUMBER = 1
MIN_STARTUP_TRIALS = 8  # space-filling trials, before TPE has enough results to model
STARTUP_FRACTION = 0.75  # of the trials; effects are estimated best from an even design
MAX_SAMPLING_ATTEMPTS = 50
OPTUNA_STATES = {
    "completed": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


class NetworkSearcher:
    """Proposes the baseline, an earlier sweep's best, a Latin hypercube, then samples from TPE.

    The baseline may lie outside the search space, so Optuna never sees it.
    """

    def __init__(
        self,
        template: RunSpec,
        space: SearchSpace,
        baseline: Hyperparameters,
        max_trials: int,
        last_start_time: float = math.inf,
        previous_trials: Sequence[RunResult] = (),
        planned_trial_count: int | None = None,
        initial_hyperparameters: Sequence[Hyperparameters] = (),
    ) -> None:
        """Create the searcher.

        Args:
            template: The spec to which each trial's hyperparameters are applied.
            baseline: The hyperparameters of trial 1.
            last_start_time: The Unix time after which no new trial but the baseline starts.
            previous_trials: Those from before an interruption. Unfinished ones are proposed first.
            planned_trial_count: `max_trials` before any extension. It sizes the Latin hypercube.
            initial_hyperparameters: Proposed after the baseline, if they are within `space`.
        """
        self.template = template
        self.previous_trials = previous_trials
        self.remaining_trial_count = max_trials - sum(run.has_ended for run in previous_trials)
        self._space = space
        self._baseline = baseline
        self._last_start_time = last_start_time
        self._distributions = {name: _create_distribution(space[name]) for name in space}
        self._unfinished_specs = [run.spec for run in previous_trials if not run.has_ended]
        self._next_request: TrainingRequest | None = None
        self._used_numbers = {run.spec.trial_number for run in previous_trials}
        self._used_hyperparameters = [baseline]
        self._optuna_trials: dict[int, optuna.Trial] = {}  # by trial number

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = template.config.training.seed
        trial_count = planned_trial_count or max_trials
        startup_count = min(
            trial_count - 1, max(MIN_STARTUP_TRIALS, int(STARTUP_FRACTION * trial_count))
        )
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_count)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        for run in previous_trials:
            if run.spec.trial_number != BASELINE_TRIAL_NUMBER:
                self._replay_trial(run)
        initial_params = [
            self._encode_params(values)
            for values in initial_hyperparameters
            if is_within_space(values, space)
        ]
        for params in initial_params + _sample_latin_hypercube(space, startup_count, seed):
            if self._decode_params(params) not in self._used_hyperparameters:
                self._study.enqueue_trial(params)

    def has_next_trial(self) -> bool:
        """Return whether `suggest_trial` would return a trial, which it then does."""
        if self._next_request is None and self.remaining_trial_count > 0:
            self._next_request = self._create_request()
        return self._next_request is not None

    def suggest_trial(self) -> TrainingRequest | None:
        """Return the next trial, or None once the trials, the time or the space are used up."""
        request = self._next_request if self.has_next_trial() else None
        self._next_request = None
        self.remaining_trial_count = self.remaining_trial_count - 1 if request else 0
        return request

    def record_result(self, run: RunResult) -> None:
        """Tell Optuna how the ended trial `run` did. A pruned one has only intermediate scores."""
        trial = self._optuna_trials.pop(run.spec.trial_number, None)
        if trial is None:
            return
        for epoch in run.history:
            trial.report(epoch[SELECTION_METRIC], int(epoch["epoch"]))
        score = run.history[-1][SELECTION_METRIC] if run.status == "completed" else None
        self._study.tell(trial, score, OPTUNA_STATES[run.status])

    def _create_request(self) -> TrainingRequest | None:
        if self._unfinished_specs:
            return TrainingRequest(self._unfinished_specs.pop(0), is_restart=True)
        trial_number = next(number for number in count(1) if number not in self._used_numbers)
        self._used_numbers.add(trial_number)
        if trial_number == BASELINE_TRIAL_NUMBER:
            return TrainingRequest(self.template.create_trial(trial_number, self._baseline))
        if not self._space or time.time() > self._last_start_time:
            return None
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            trial = self._study.ask(self._distributions)
            spec = self._create_new_spec(trial_number, self._decode_params(trial.params))
            if spec:
                self._optuna_trials[trial_number] = trial
                self._used_hyperparameters.append(spec.hyperparameters)
                return TrainingRequest(spec)
            self._study.tell(trial, state=TrialState.FAIL)  # samplers ignore failed trials
        return None

    def _create_new_spec(
        self, trial_number: int, hyperparameters: Hyperparameters
    ) -> RunSpec | None:
        """Return a trial's spec, or None if `hyperparameters` are a repeat or are invalid."""
        if hyperparameters in self._used_hyperparameters:
            return None
        try:
            return self.template.create_trial(trial_number, hyperparameters)
        except PlantlabError:  # valid values can conflict, such as width and dilations
            return None

    def _replay_trial(self, run: RunResult) -> None:
        hyperparameters = run.spec.hyperparameters
        self._used_hyperparameters.append(hyperparameters)
        self._study.enqueue_trial(self._encode_params(hyperparameters))
        self._optuna_trials[run.spec.trial_number] = self._study.ask(self._distributions)
        if run.has_ended:
            self.record_result(run)

    def _encode_params(self, hyperparameters: Hyperparameters) -> OptunaParams:
        params = {}
        for name, dimension in self._space.items():
            value = hyperparameters[name]
            params[name] = value if isinstance(dimension, Range) else dimension.index(value)
        return params

    def _decode_params(self, params: OptunaParams) -> Hyperparameters:
        return {name: _decode_value(self._space[name], params[name]) for name in self._space}


def _sample_latin_hypercube(space: SearchSpace, sample_count: int, seed: int) -> list[OptunaParams]:
    """Cover `space` evenly. A few random samples often repeat one choice and miss others."""
    if not space:
        return []
    points = LatinHypercube(len(space), seed=seed).random(sample_count).tolist()
    return [
        dict(zip(space, map(_get_quantile, space.values(), point), strict=True)) for point in points
    ]


def _get_quantile(dimension: Dimension, fraction: float) -> float:
    if not isinstance(dimension, Range):
        return int(fraction * len(dimension))
    if dimension.log:
        value = dimension.low * (dimension.high / dimension.low) ** fraction
    else:
        value = dimension.low + (dimension.high - dimension.low) * fraction
    return round(value) if isinstance(dimension.low, int) else value


def _create_distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution(range(len(dimension)))
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _decode_value(dimension: Dimension, sampled_value: Any) -> Any:
    if not isinstance(dimension, Range):
        return dimension[sampled_value]
    # Three significant digits fit in a table, and can be typed back into --set.
    value = sampled_value if isinstance(sampled_value, int) else float(f"{sampled_value:.3g}")
    return min(max(value, dimension.low), dimension.high)
