"""Simulate searches, and count how often a sweep's conclusion is right.

    python -m benchmarks.effects [--searches N] [--trials N ...]

The searches use the real sampler and pruning, the default search spaces and three epochs. A score
is a learning curve, plus planted effects, plus seed noise of which half persists over the epochs.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable
from importlib.resources import as_file, files
from typing import Any, NamedTuple

import numpy as np

from tasks.config.loader import load_settings
from tasks.config.schema import Settings
from tasks.config.search_space import Domain, Range
from tasks.execution.scheduler import PerNetworkScheduler
from tasks.execution.searcher import NetworkSearcher
from tasks.runs.effects import estimate_effects
from tasks.runs.result import SELECTION_METRIC, RunResult
from tasks.runs.spec import RunSpec

LEARNING_CURVE = (0.6, 0.7, 0.75)
SEED_NOISE = 0.01  # the standard deviation of a score

# Maps a value's position in its domain, from 0 to 1, to an effect in units of `SEED_NOISE`.
EffectShape = Callable[[float], float]


class Scenario(NamedTuple):
    """The planted effects of one network, of which the first is the one to find."""

    network: str
    effects: dict[str, EffectShape]


def compute_peak(position: float) -> float:
    return 1 - (2 * position - 1) ** 2


SCENARIOS = {
    "No effect": Scenario("ea-hfa", {}),
    "`alpha`: a slope of 2": Scenario("ea-hfa", {"alpha": lambda position: 2 * position}),
    "`alpha`: a step of 2": Scenario("ea-hfa", {"alpha": lambda position: 2 * (position > 0.5)}),
    "`alpha`: a slope of 2, beside a peak of 10 in `lr`": Scenario(
        "ea-hfa",
        {
            "alpha": lambda position: 2 * position,
            "lr": lambda position: 10 * compute_peak(position),
        },
    ),
    "`alpha`: a slope of 5": Scenario("ea-hfa", {"alpha": lambda position: 5 * position}),
    "`k`: a slope of 2": Scenario("ea-hfa", {"k": lambda position: 2 * position}),
    "`dilations`: a step of 2": Scenario(
        "pltransformer", {"dilations": lambda position: 2 * (position > 0.5)}
    ),
}


def get_position(value: Any, domain: Domain) -> float:
    if not isinstance(domain, Range):
        return domain.index(value) / (len(domain) - 1)
    scale = math.log if domain.log else float
    return (scale(value) - scale(domain.low)) / (scale(domain.high) - scale(domain.low))


def simulate_search(
    settings: Settings, scenario: Scenario, trial_count: int, seed: int
) -> list[RunResult]:
    space = settings.search_spaces[scenario.network]
    config = settings.run_configs[scenario.network]
    template = RunSpec("search", config.apply_overrides(epochs=len(LEARNING_CURVE), seed=seed), "")
    baseline = settings.get_first_trial_hyperparameters(scenario.network)
    searcher = NetworkSearcher(template, space, baseline, trial_count)
    scheduler = PerNetworkScheduler([searcher])
    rng = np.random.default_rng(seed)
    trials = []
    while request := searcher.suggest_trial():
        trial = RunResult(request.spec, "completed")
        effect = sum(
            shape(get_position(trial.spec.hyperparameters[name], space[name]))
            for name, shape in scenario.effects.items()
        )
        noise = (rng.normal() + rng.normal(size=len(LEARNING_CURVE))) / math.sqrt(2)
        for epoch, score in enumerate(LEARNING_CURVE + SEED_NOISE * (effect + noise), start=1):
            trial.history.append({"epoch": epoch, SELECTION_METRIC: score})
            if scheduler.should_stop(trial.spec, trial.history[-1]) and epoch < len(LEARNING_CURVE):
                trial.status = "pruned"
                break
        searcher.record_result(trial)
        trials.append(trial)
    return trials


def format_rates(
    settings: Settings, scenario: Scenario, trial_count: int, search_count: int
) -> str:
    """Return the cells for the planted effect's detection rate, and the false positive rate."""
    planted_name = next(iter(scenario.effects), None)
    planted_verdicts: Counter[str] = Counter()
    null_verdicts: Counter[str] = Counter()
    for seed in range(search_count):
        trials = simulate_search(settings, scenario, trial_count, seed)
        for effect in estimate_effects(trials, settings.search_spaces[scenario.network]):
            if effect.name == planted_name:
                planted_verdicts[effect.verdict] += 1
            elif effect.name not in scenario.effects:
                null_verdicts[effect.verdict] += 1
    found = f"{planted_verdicts['important'] / search_count:.0%}" if planted_name else ""
    return f"{found} | {null_verdicts['important'] / null_verdicts.total():.1%}"


def main() -> None:
    with as_file(files("tasks.common") / "template" / "params.yaml") as params_path:
        settings = load_settings(params_path, None, [])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--trials", type=int, nargs="+", default=[settings.sweep.trials])
    options = parser.parse_args()
    print("| Planted effects | Trials | Found | No effect, but called important |")
    print("|---|---|---|---|")
    for trial_count in options.trials:
        for title, scenario in SCENARIOS.items():
            rates = format_rates(settings, scenario, trial_count, options.searches)
            print(f"| {title} | {trial_count} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
