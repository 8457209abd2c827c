"""State what a sweep's search showed about each hyperparameter, in sentences and as a table."""

import math
from collections.abc import Mapping, Sequence

from tasks.common.formatting import format_value
from tasks.reporting.table import Cell, NumericCell, Table
from tasks.runs.effects import HyperparameterEffect

EffectsByNetwork = Mapping[str, Sequence[HyperparameterEffect]]

VERDICT_TITLES = {
    "important": "matters",
    "no_difference": "no measurable difference",
    "too_few_trials": "too few trials to tell",
}


def describe_search(effects_by_network: EffectsByNetwork) -> list[str]:
    """Return a sentence for each hyperparameter, with each network's most important one first."""
    sentences = [
        f"{network}: {describe_effect(effect)}"
        for network, effects in effects_by_network.items()
        for effect in _sort_by_importance(effects)
    ]
    verdicts = {effect.verdict for effects in effects_by_network.values() for effect in effects}
    if "too_few_trials" in verdicts:
        sentences.append("For more trials, run `plantlab sweep --extend 20`.")
    return sentences


def describe_effect(effect: HyperparameterEffect) -> str:
    """Return one sentence on `effect`, in points of validation macro F1."""
    contrast = effect.contrast
    if contrast is None or effect.verdict == "too_few_trials":
        return f"too few trials to tell whether {effect.name} matters."
    difference = 100 * contrast.difference
    margin = 100 * contrast.margin
    comparison = (
        f"{format_value(contrast.better_value)} scored {difference:.1f} F1 points "
        f"({difference - margin:.1f} to {difference + margin:.1f}) "
        f"above {format_value(contrast.worse_value)}"
    )
    if effect.verdict == "important":
        return (
            f"{effect.name} matters, and explains {effect.importance:.0%} of the trials' "
            f"variance: {comparison}."
        )
    return f"{effect.name} made no measurable difference {_format_span(effect)}: {comparison}."


def create_effects_table(network: str, effects: Sequence[HyperparameterEffect], name: str) -> Table:
    """Return each hyperparameter's verdict, importance and effect, with the effect's interval."""
    rows: list[list[Cell]] = []
    for effect in _sort_by_importance(effects):
        values = ["", ""]
        fractions = [effect.importance, math.nan, math.nan, math.nan]
        if contrast := effect.contrast:
            values = [format_value(contrast.better_value), format_value(contrast.worse_value)]
            fractions[1:] = [contrast.difference + sign * contrast.margin for sign in (0, -1, 1)]
        numbers = [NumericCell(100 * fraction, format_spec=".1f") for fraction in fractions]
        rows.append([effect.name, VERDICT_TITLES[effect.verdict], *values, *numbers])
    header = [
        "Hyperparameter",
        "Verdict",
        "Better",
        "Worse",
        "Importance %",
        "Effect",
        "From",
        "To",
    ]
    note = (
        "An effect is in points of validation macro F1, with its confidence interval. Importance "
        "is the part of the trials' variance that the hyperparameter explains."
    )
    return Table(name, f"What mattered for {network}", header, rows, note)


def _sort_by_importance(effects: Sequence[HyperparameterEffect]) -> list[HyperparameterEffect]:
    def get_sort_key(effect: HyperparameterEffect) -> tuple[int, float]:
        importance = effect.importance if effect.contrast else 0.0
        return list(VERDICT_TITLES).index(effect.verdict), -importance

    return sorted(effects, key=get_sort_key)


def _format_span(effect: HyperparameterEffect) -> str:
    values = effect.values
    if all(type(value) in (int, float) for value in values):
        return f"between {format_value(values[0])} and {format_value(values[-1])}"
    return f"among the {len(values)} values tried"
