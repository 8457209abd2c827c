"""A report's tables of inference cost, of the faithfulness of EA-HFA's points, and of trials."""

from plantmodels.evaluation.faithfulness import SELECTION_METHODS
from plantmodels.networks.ea_hfa.config import LEVEL_COUNT
from tasks.common.formatting import format_value
from tasks.reporting.contents import VariantSummary
from tasks.reporting.table import Cell, NumericCell, Table
from tasks.runs.result import SELECTION_METRIC, RunResult

BYTES_PER_MEGABYTE = 2**20
LEVELS = range(1, LEVEL_COUNT + 1)
SELECTION_METHOD_TITLES = ("Chosen points", "Grad-CAM", "Random")
# The title and the note of each faithfulness metric's table.
FAITHFULNESS_TABLES = {
    "on_lesions": (
        "Points on lesions",
        "The percentage of each method's cells that touch a lesion, on newly drawn leaves. Every "
        "method has the level's K cells, which at deep levels outnumber those with a lesion.",
    ),
    "deletion": (
        "Deleting the points",
        "The fall in the true class's probability, in points, when each method's cells are painted "
        "over from their surroundings in test photos. The larger, the more they mattered.",
    ),
}


def create_cost_table(variants: list[VariantSummary]) -> Table | None:
    """Tabulate size, compute, latency and memory, or return None if none was measured."""
    costs = {variant.name: variant.cost for variant in variants if variant.cost}
    if not costs:
        return None
    rows: list[list[Cell]] = [
        [
            name,
            NumericCell(cost.parameter_count / 1e6),
            NumericCell(cost.mac_count / 1e9, format_spec=".3f"),
            NumericCell(cost.weight_bytes / BYTES_PER_MEGABYTE, format_spec=".1f"),
            NumericCell(1000 * cost.latency_seconds, format_spec=".1f"),
            NumericCell(cost.peak_bytes / BYTES_PER_MEGABYTE, format_spec=".1f"),
        ]
        for name, cost in costs.items()
    ]
    header = ["Variant", "Parameters, M", "GMAC", "Size, MB", "Latency, ms", "Peak memory, MB"]
    device_name = next(iter(costs.values())).device_name
    note = f"One photo at the variant's image size, in eager float32 on {device_name}."
    return Table("costs", "Cost", header, rows, note)


def create_faithfulness_tables(variants: list[VariantSummary]) -> list[Table]:
    """Return a table for each faithfulness metric that was measured."""
    measured_variants = [variant for variant in variants if variant.faithfulness]
    tables = [_create_method_table(measured_variants, metric) for metric in FAITHFULNESS_TABLES]
    tables.append(_create_pixel_classifier_table(measured_variants))
    return [table for table in tables if table.rows]


def create_trials_table(network: str, trials: list[RunResult], table_name: str) -> Table:
    """Tabulate each trial's hyperparameters, status and last validation score."""
    names = list(trials[0].spec.hyperparameters)
    rows: list[list[Cell]] = []
    for trial in trials:
        values = [format_value(trial.spec.hyperparameters[name]) for name in names]
        epoch_count = NumericCell.from_count(len(trial.history))
        score: Cell = ""
        if trial.history:
            score = NumericCell.from_fractions([trial.history[-1][SELECTION_METRIC]])
        rows.append([trial.spec.name, *values, trial.status, epoch_count, score])
    header = ["Trial", *names, "Outcome", "Epochs", "Validation macro F1"]
    return Table(table_name, f"The {network} trials", header, rows)


def _create_method_table(variants: list[VariantSummary], metric: str) -> Table:
    """Compare the point selection methods on `metric`, at each level that has it."""
    rows: list[list[Cell]] = []
    for variant in variants:
        for level in LEVELS:
            keys = [f"{metric}/{level}/{method}" for method in SELECTION_METHODS]
            if keys[0] in variant.faithfulness[0]:
                cells = [_average_over_runs(variant, key) for key in keys]
                rows.append([variant.name, str(level), *cells])
    title, note = FAITHFULNESS_TABLES[metric]
    return Table(metric, title, ["Variant", "Level", *SELECTION_METHOD_TITLES], rows, note)


def _create_pixel_classifier_table(variants: list[VariantSummary]) -> Table:
    rows: list[list[Cell]] = [
        [variant.name, *(_average_over_runs(variant, f"accuracy/{level}") for level in LEVELS)]
        for variant in variants
    ]
    header = ["Variant", *(f"Level {level}" for level in LEVELS)]
    note = "Top-1 of each level's mean logits. At chance, its entropy says nothing about disease."
    return Table("pixel_classifiers", "The per-pixel classifiers", header, rows, note)


def _average_over_runs(variant: VariantSummary, key: str) -> NumericCell:
    return NumericCell.from_fractions([metrics[key] for metrics in variant.faithfulness], ".1f")
