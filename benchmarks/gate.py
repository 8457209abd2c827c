"""Simulate the gate's decisions, with fixed seeds.

python -m benchmarks.gate [--only first|same-data|retraining] [--sequences N]
"""

import argparse
from collections import defaultdict

import numpy as np

from tests.support.gate_simulation import (
    CHALLENGER_CASES,
    FIRST_MODEL_CASES,
    create_gate_records,
    measure_first_promotion_rate,
    measure_promotion_rate,
)
from tests.support.retraining_simulation import (
    LABEL_ERRORS,
    REGRESSIONS,
    RULES,
    SCENARIOS,
    simulate_retraining,
)

ROUND_COUNT = 500
FIRST_MODEL_ROUND_COUNT = 2000
SEQUENCE_COUNT = 8


def print_first_model_rates() -> None:
    """Print how often a first model is promoted, for chance-level and for accurate classifiers."""
    for name, (group_counts, max_group_size) in FIRST_MODEL_CASES.items():
        records = create_gate_records(group_counts, max_group_size)
        majority_accuracy = round(max(group_counts) / sum(group_counts), 3)
        cells = []
        for classifier in ("uniform", "prior", "majority", majority_accuracy, 0.8, 0.97):
            rate = measure_first_promotion_rate(records, classifier, FIRST_MODEL_ROUND_COUNT)
            cells.append(f"{classifier}: {rate:.1%}")
        print(f"First model, {name}: {', '.join(cells)}")


def print_challenger_rates() -> None:
    """Print how often a challenger replaces an equally accurate and a less accurate incumbent."""
    for name, (records, incumbent_accuracy, better_accuracy) in CHALLENGER_CASES.items():
        equal_rate, better_rate = (
            measure_promotion_rate(records, accuracy, incumbent_accuracy, ROUND_COUNT)
            for accuracy in (incumbent_accuracy, better_accuracy)
        )
        print(
            f"{name}: {equal_rate:.1%} of equal models, and {better_rate:.1%} of "
            f"{better_accuracy} against {incumbent_accuracy}"
        )


def print_retraining_results(sequence_count: int) -> None:
    """Print each scenario's regret under both rules, and then the pooled promotion rates."""
    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        seeds = range(index * sequence_count, (index + 1) * sequence_count)
        observations = simulate_retraining(scenario, seeds, RULES, REGRESSIONS, LABEL_ERRORS)
        for rule in RULES:
            mean_regret = 100 * np.mean(observations.pop((rule, "mean regret")))
            field_regret = 100 * np.mean(observations.pop((rule, "field regret")))
            worse_outcomes = [
                outcome
                for regression in REGRESSIONS
                for outcome in observations[rule, f"worse in {regression}"]
            ]
            print(
                f"{name}, {rule}: regret {mean_regret:.2f} points, {field_regret:.2f} in the "
                f"field; worse models promoted {format_rate(worse_outcomes)}",
                flush=True,
            )
        for (rule, measure), values in observations.items():
            outcomes[measure][rule] += values
    for measure in sorted(outcomes):
        cells = [f"{rule} {format_rate(outcomes[measure][rule])}" for rule in RULES]
        print(f"{measure}: {'; '.join(cells)}")


def format_rate(outcomes: list[bool]) -> str:
    """Return the fraction of `outcomes` that are true, with both counts."""
    return f"{sum(outcomes) / max(1, len(outcomes)):.1%} ({sum(outcomes)} of {len(outcomes)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["first", "same-data", "retraining"])
    parser.add_argument("--sequences", type=int, default=SEQUENCE_COUNT, help="for each scenario")
    options = parser.parse_args()
    if options.only in (None, "first"):
        print_first_model_rates()
    if options.only in (None, "same-data"):
        print_challenger_rates()
    if options.only in (None, "retraining"):
        print_retraining_results(options.sequences)


if __name__ == "__main__":
    main()
