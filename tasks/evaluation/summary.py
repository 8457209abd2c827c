"""Print the scores of an evaluation as tables."""

from collections.abc import Mapping, Sequence

from plantmodels.evaluation.image_results import OVERLAP
from plantmodels.evaluation.results import format_severity_summary
from plantmodels.evaluation.severity import SEVERITY_COLUMN
from plantmodels.evaluation.significance import SIGNIFICANCE_LEVEL
from plantmodels.evaluation.source_scores import Scores
from plantmodels.inference.predictions import STATUS_OK, STATUS_UNFAMILIAR
from tasks.common.console import print_lines, print_table

ALL_ROW = "(all)"
MIN_P_VALUE = 0.001


def print_summary(scores: Scores) -> None:
    """Print `scores`, those of a `SourceEvaluation`, on standard output."""
    for model in scores["models"]:
        _print_counts(model, scores["photos"])
        if model["overall"]:
            _print_accuracy_tables(model)
        if model["unknown"]:
            _print_unknown_labels(model)
    for comparison in scores["comparisons"]:
        if any(model["scored"] for model in scores["models"]):
            _print_comparison(comparison)
    if scores.get("lesion_maps"):
        _print_lesion_scores(scores["lesion_maps"], scores["photos"])


def _print_counts(model: Scores, image_count: int) -> None:
    title = f"Version {model['version']}"
    if model["name"] != model["version"]:
        title += f" ({model['name']})"
    overall = model["overall"]
    if overall:
        low, high = overall["accuracy_interval"]
        title += (
            f": accuracy {overall['accuracy']:.1%} on {overall['photos']} photos "
            f"(95% interval {low:.1%} to {high:.1%})"
        )
    _print_line(f"{title}.")
    if overall and overall["severity"]:
        _print_line(format_severity_summary(overall["severity"]))
    left_out = _format_counts(model["left_out"]) or "none"
    _print_line(f"Labels scored: {model['scored']} of {image_count} photos. Left out: {left_out}.")

    overlap = model["overlap"]
    line = f"Overlap with its training data: {_format_counts(overlap['by_kind']) or 'none found'}."
    if overlap["accuracy"] is not None:
        line += f" Its accuracy on those is {overlap['accuracy']:.1%}."
    other_count = model["left_out"][OVERLAP] - overlap["photos"]
    if other_count:
        line += f" {other_count} more overlap with another model's."
    if not overlap["checked"]:
        line += " The check is incomplete, since this workspace lacks its dataset version."
    _print_line(f"{line}\n")


def _print_accuracy_tables(model: Scores) -> None:
    subsets = model["by_domain"]
    if len(subsets) > 1:
        subsets = {ALL_ROW: model["overall"]} | subsets
    _print_subsets("domain", subsets)
    for column, column_subsets in model["by_column"].items():
        _print_subsets(column, column_subsets)
    for domain, subset in subsets.items():
        _print_table(
            f"By class: {domain}" if len(subsets) > 1 else "By class",
            ["Class", "Photos", "Recall (95% interval)", "Precision", "F1"],
            [
                [
                    label,
                    str(metrics["support"]),
                    _format_estimate(metrics["recall"], metrics["recall_interval"]),
                    _format_percentage(metrics["precision"]),
                    _format_percentage(metrics["f1"]),
                ]
                for label, metrics in subset["by_class"].items()
            ],
        )
    _print_table(
        "By status",
        ["Domain", "Status", "Photos", "Share", "Accuracy", "Mean confidence"],
        [
            [
                domain,
                status,
                str(metrics["photos"]),
                _format_percentage(metrics["photos"] / subset["photos"]),
                _format_percentage(metrics["accuracy"]),
                _format_percentage(metrics["mean_confidence"]),
            ]
            for domain, subset in subsets.items()
            for status, metrics in subset["by_status"].items()
        ],
    )


def _print_subsets(name: str, subsets: Mapping[str, Scores]) -> None:
    """Print a row for each value of the domain or the user's column `name`."""
    header = ["Photos", "Groups", "Accuracy (95% interval)", "Macro F1", "Calibration error"]
    rows = [
        [
            value,
            str(subset["photos"]),
            str(subset["groups"]),
            _format_estimate(subset["accuracy"], subset["accuracy_interval"]),
            _format_percentage(subset["macro_f1"]),
            f"{subset['calibration_error']:.3f}",
        ]
        for value, subset in subsets.items()
    ]
    # Within one grade, kappa is 0 whatever the model predicts.
    if name != SEVERITY_COLUMN and any(subset["severity"] for subset in subsets.values()):
        header.append("Severity kappa")
        for row, subset in zip(rows, subsets.values(), strict=True):
            row.append(f"{subset['severity']['kappa']:.2f}" if subset["severity"] else "")
    _print_table(f"By {name}", [name.capitalize(), *header], rows)


def _print_unknown_labels(model: Scores) -> None:
    subsets = model["by_unknown_label"]
    if len(subsets) > 1:
        subsets = {ALL_ROW: model["unknown"]} | subsets
    _print_table(
        f"Labels that version {model['version']} does not know",
        ["Label", "Photos", "Unfamiliar (95% interval)", "Status ok", "Most often called"],
        [
            [
                label,
                str(subset["photos"]),
                _format_estimate(subset[STATUS_UNFAMILIAR], subset["unfamiliar_interval"]),
                _format_percentage(subset[STATUS_OK]),
                next(iter(subset["predictions"])),
            ]
            for label, subset in subsets.items()
        ],
    )
    if model["overall"]:
        _print_line(
            f"With these {model['unknown']['photos']} photos as errors, the accuracy is "
            f"{model['accuracy_with_unknown_labels']:.1%}."
        )
    _print_line("If a label is another name for a class, map it under data.aliases.\n")


def _print_comparison(comparison: Scores) -> None:
    first = f"version {comparison['first_version']}"
    second = f"version {comparison['second_version']}"
    overall = comparison["overall"]
    subsets = [
        ("Labels that both know" if comparison["either_knows"] else ALL_ROW, overall),
        ("Labels that either knows", comparison["either_knows"]),
    ]
    if len(comparison["by_domain"]) > 1:
        subsets += [(f"Domain {name}", subset) for name, subset in comparison["by_domain"].items()]
    for column, column_subsets in comparison["by_column"].items():
        subsets += [(f"{column} {value}", subset) for value, subset in column_subsets.items()]
    subsets += comparison["by_class"].items()
    rows = [
        [
            name,
            str(subset["photos"]),
            _format_percentage(subset["first_accuracy"]),
            _format_percentage(subset["second_accuracy"]),
            _format_difference(subset),
            _format_p_value(subset["p_value"]),
        ]
        for name, subset in subsets
        if subset
    ]
    if rows:
        header = ["", "Photos", first.title(), second.title(), "Points (95% interval)", "p"]
        _print_table(f"Paired comparison: {second} minus {first}", header, rows)
    if not overall:
        _print_line(f"No photo has a label that both {first} and {second} know.")
        return
    if overall["p_value"] >= SIGNIFICANCE_LEVEL:
        verdict = "The difference is within noise"
    else:
        verdict = f"{(second if overall['difference'] > 0 else first).title()} is more accurate"
    _print_line(
        f"{verdict} (p: {_format_p_value(overall['p_value'])}). Of the {overall['photos']} photos "
        f"whose labels both know, only {first} is right on {overall['only_first_correct']}, and "
        f"only {second} on {overall['only_second_correct']}."
    )


def _print_lesion_scores(scores: Scores, image_count: int) -> None:
    left_out = _format_counts(scores["left_out"]) or "none"
    _print_line(f"Masks scored: {scores['scored']} of {image_count} photos. Left out: {left_out}.")
    if scores["color_index"]["average_precision"] is None:
        _print_line("No scored mask has a lesion, so average precision is undefined.")
        return
    if scores["lesion_index"]:
        _print_line(f"In masks of class indices, {scores['lesion_index']} is taken as the lesion.")
    metrics_by_name = [(f"Version {model['version']}", model) for model in scores["models"]]
    rows = [
        [name, f"{metrics['average_precision']:.3f}", f"{metrics['photo_mean']:.3f}"]
        for name, metrics in [*metrics_by_name, ("Colour index 2R-G-B", scores["color_index"])]
    ]
    rows.append(["Random", f"{scores['lesion_fraction']:.3f}", ""])
    header = ["Lesion map", "All pixels", "Mean of photos with a lesion"]
    _print_table("Pixel average precision", header, rows)


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_table(header, rows, title, fold_redirected=False)


def _print_line(text: str) -> None:
    print_lines(text.split("\n"))


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count)


def _format_percentage(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def _format_estimate(fraction: float, interval: tuple[float, float]) -> str:
    return f"{fraction:.1%} ({interval[0]:.1%} to {interval[1]:.1%})"


def _format_difference(comparison: Scores) -> str:
    low, high = comparison["difference_interval"]
    return f"{100 * comparison['difference']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def _format_p_value(p_value: float) -> str:
    return f"<{MIN_P_VALUE}" if p_value < MIN_P_VALUE else f"{p_value:.3f}"
