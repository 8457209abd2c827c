"""A report's figures: learning curves, t-SNE embeddings and hyperparameter effects."""

import math
from itertools import cycle, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from plantmodels.evaluation.figures import truncate_label
from tasks.common.formatting import format_value
from tasks.reporting.contents import VariantSummary
from tasks.runs.result import SELECTION_METRIC, RunResult

FIGURE_WIDTH_INCHES = 9
LEGEND_ROW_HEIGHT_INCHES = 0.22
MAX_COLUMN_COUNT = 3  # of panels, and of legend entries
COLORS = [colormaps["tab10"](index) for index in range(10)]
LINE_STYLES = ("-", "--", ":")
MARKERS = ("o", "^", "s", "x")
CURVE_TITLES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    SELECTION_METRIC: "Validation macro F1",
}


def plot_learning_curves(variants: list[VariantSummary]) -> Figure:
    """Plot one panel for each metric, with a line for each run, styled by variant."""
    figure, panels = _create_panels(len(CURVE_TITLES), 2.7, legend_size=len(variants))
    styles = cycle(product(LINE_STYLES, COLORS))
    legend_handles = {}
    for variant, (line_style, color) in zip(variants, styles, strict=False):
        for result in variant.results:
            history = result.run.history
            epochs = [epoch["epoch"] for epoch in history]
            for axes, metric in zip(panels, CURVE_TITLES, strict=True):
                values = [epoch[metric] for epoch in history]
                lines = axes.plot(
                    epochs, values, f".{line_style}", color=color, linewidth=1, markersize=3
                )
                legend_handles[variant.name] = lines[0]
    for axes, title in zip(panels, CURVE_TITLES.values(), strict=True):
        axes.set(xlabel="Epoch", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _add_legend(figure, legend_handles)
    return figure


def plot_embeddings(variants: list[VariantSummary]) -> Figure:
    """Plot the t-SNE embedding of each variant that has a visualization, styled by class."""
    visualizations = {
        variant.name: variant.visualization for variant in variants if variant.visualization
    }
    class_names = sorted(
        {label for visualization in visualizations.values() for label in visualization.labels}
    )
    panel_height = 3 if len(visualizations) > 2 else 4
    figure, panels = _create_panels(len(visualizations), panel_height, len(class_names))
    legend_handles = {}
    for axes, (variant_name, visualization) in zip(panels, visualizations.items(), strict=True):
        labels = np.array(visualization.labels)
        for class_name, (marker, color) in zip(class_names, cycle(product(MARKERS, COLORS))):
            points = visualization.tsne_points[labels == class_name]
            lines = axes.plot(points[:, 0], points[:, 1], marker, color=color, markersize=3)
            legend_handles[class_name] = lines[0]
        axes.set(title=truncate_label(variant_name), xticks=[], yticks=[], box_aspect=1)
        axes.spines[:].set(visible=True, color="lightgrey")
    _add_legend(figure, legend_handles)
    return figure


def plot_hyperparameter_effects(trials: list[RunResult]) -> Figure | None:
    """Plot each searched hyperparameter against the validation score, or return None if none is."""
    scored_trials = [trial for trial in trials if trial.status != "failed" and trial.history]
    if not scored_trials or not scored_trials[0].spec.hyperparameters:
        return None
    names = list(scored_trials[0].spec.hyperparameters)
    figure, panels = _create_panels(len(names), 2.8, legend_size=2)
    scores = np.array([100 * trial.history[-1][SELECTION_METRIC] for trial in scored_trials])
    is_completed = np.array([trial.status == "completed" for trial in scored_trials])
    for axes, name in zip(panels, names, strict=True):
        values = [trial.spec.hyperparameters[name] for trial in scored_trials]
        positions = _configure_x_axis(axes, values)
        completed_lines = axes.plot(
            positions[is_completed], scores[is_completed], "o", color=COLORS[0]
        )
        pruned_lines = axes.plot(
            positions[~is_completed],
            scores[~is_completed],
            "o",
            color="grey",
            markerfacecolor="none",
        )
        axes.set(xlabel=name, ylabel="Validation macro F1, %")
    legend_handles = {
        "Ran to its end": completed_lines[0],
        "Stopped early, at a lower epoch": pruned_lines[0],
    }
    _add_legend(figure, legend_handles)
    return figure


def _create_panels(
    panel_count: int, panel_height: float, legend_size: int
) -> tuple[Figure, list[Axes]]:
    """Return a grid of axes, with space below it for a legend of `legend_size` entries."""
    column_count = min(MAX_COLUMN_COUNT, panel_count)
    row_count = math.ceil(panel_count / column_count)
    legend_height = LEGEND_ROW_HEIGHT_INCHES * math.ceil(legend_size / MAX_COLUMN_COUNT)
    figure_size = (FIGURE_WIDTH_INCHES, row_count * panel_height + legend_height)
    figure = Figure(figsize=figure_size, layout="constrained")
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, panels


def _add_legend(figure: Figure, handles: dict[str, Line2D]) -> None:
    labels = [truncate_label(label) for label in handles]
    figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=MAX_COLUMN_COUNT, frameon=False
    )


def _configure_x_axis(axes: Axes, values: list[object]) -> np.ndarray:
    """Make the x axis linear, logarithmic or categorical, and return the positions of `values`."""
    if all(type(value) in (int, float) for value in values):
        positions = np.array(values, float)
        if positions.min() > 0 and positions.max() > 10 * positions.min():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.tick_params("x", rotation=30)
        return positions
    choices = sorted(
        set(values), key=lambda value: value if isinstance(value, tuple) else (str(value),)
    )
    tick_labels = [format_value(choice) for choice in choices]
    axes.set_xticks(range(len(choices)), tick_labels, rotation=30, ha="right")
    return np.array([choices.index(value) for value in values])
