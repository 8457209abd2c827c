"""Plotting a confusion matrix."""

import numpy as np
from matplotlib.figure import Figure

from plantmodels.evaluation.results import EvaluationResult

MAX_LABEL_LENGTH = 32  # characters
MAX_FIGURE_INCHES = 24


def truncate_label(label: str) -> str:
    """Replace the middle of `label` with an ellipsis if it exceeds `MAX_LABEL_LENGTH`."""
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    half_length = MAX_LABEL_LENGTH // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def plot_confusion_matrix(result: EvaluationResult, title: str) -> Figure:
    """Plot the counts of `result`, each shaded by its fraction of the true class."""
    counts = result.confusion_matrix
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    labels = [truncate_label(name) for name in result.classes]
    size_inches = min(MAX_FIGURE_INCHES, 4 + 0.4 * len(labels))
    figure = Figure(figsize=(size_inches, size_inches), layout="constrained")
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True", title=title)
    for row, column in zip(*counts.nonzero(), strict=True):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    return figure
