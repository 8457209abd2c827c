"""Early stopping of search trials with ASHA, separately for each network."""

import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from tasks.execution.searcher import BASELINE_TRIAL_NUMBER, NetworkSearcher
from tasks.runs.result import SELECTION_METRIC
from tasks.runs.spec import RunSpec

RUNG_COUNT = 3
NO_CONTROLLER: Any = None  # ASHA does not use the controller


class PerNetworkScheduler(FIFOScheduler):
    """Stops the worse half of a network's trials at each rung, but never its baseline.

    The rungs identify a trial by its number, so a resumed trial does not enter a rung twice.
    """

    def __init__(self, searchers: Iterable[NetworkSearcher]) -> None:
        super().__init__()
        self._schedulers: dict[str, ASHAScheduler] = {}
        for searcher in searchers:
            config = searcher.template.config
            self._schedulers[config.network] = _create_asha(config.training.epochs)
            for run in searcher.previous_trials:
                for epoch in run.history:
                    self.should_stop(run.spec, epoch)

    def should_stop(self, spec: RunSpec, metrics: dict[str, Any]) -> bool:
        """Enter an epoch's `metrics` in its rung, and return whether to prune the trial."""
        scheduler = self._schedulers[spec.config.network]
        trial: Any = SimpleNamespace(trial_id=str(spec.trial_number))
        scheduler.on_trial_add(NO_CONTROLLER, trial)
        decision = scheduler.on_trial_result(NO_CONTROLLER, trial, metrics)
        return decision == self.STOP and spec.trial_number != BASELINE_TRIAL_NUMBER

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Decide whether `trial` continues."""
        should_stop = self.should_stop(trial.config["request"].spec, result)
        return self.STOP if should_stop else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        """Enter the last epoch of `trial`, which `on_trial_result` does not get."""
        self.should_stop(trial.config["request"].spec, result)


def _create_asha(epochs: int) -> ASHAScheduler:
    return ASHAScheduler(
        time_attr="epoch",
        metric=SELECTION_METRIC,
        mode="max",
        max_t=epochs,
        grace_period=math.ceil(epochs / 2**RUNG_COUNT),
        reduction_factor=2,
        stop_last_trials=False,
    )
