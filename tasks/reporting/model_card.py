"""Render a version's model card: its limits, data, test scores and gate decisions."""

from collections import Counter

import numpy as np
from mlflow.entities.model_registry import ModelVersion

from plantmodels.audit.leakage import format_overlay_notice
from plantmodels.config import RunConfig
from plantmodels.data.manifest import SPLITS, Manifest
from plantmodels.data.synthetic import get_synthetic_data_warnings
from plantmodels.evaluation.calibration import compute_calibration_error
from plantmodels.evaluation.gate import GateDecision
from plantmodels.evaluation.results import EvaluationResult, format_severity_summary
from plantmodels.inference.predictions import (
    STATUS_OK,
    STATUS_UNFAMILIAR,
    STATUS_UNSURE,
    Predictions,
)
from tasks.common.formatting import escape_markdown, format_hyperparameters, format_markdown_table
from tasks.runs.spec import RunSpec

# An accuracy whose 95% interval is wider than this is reported as uncertain.
MAX_INTERVAL_WIDTH = 0.1
DOMAIN_TABLE_HEADER = (
    "Domain",
    "Accuracy",
    "Macro F1",
    "Calibration error",
    "Unsure",
    "Unfamiliar",
    "Accuracy when ok",
)


def render_model_card(
    model_version: ModelVersion,
    spec: RunSpec,
    manifest: Manifest,
    test_predictions: Predictions,
    decisions: dict[str, GateDecision],
) -> str:
    """Return the model card in Markdown. `decisions` is keyed by alias."""
    result = EvaluationResult.from_predictions(manifest.get_split("test"), test_predictions)
    decision_lines = [f"{alias}: {decision.reason}." for alias, decision in decisions.items()]
    paragraphs = [
        f"# {escape_markdown(model_version.name)}, version {model_version.version}",
        escape_markdown(_describe_training(spec.config, manifest, model_version.tags)),
        "## Limits",
        _format_bullets(_list_limits(manifest, result)),
        "## Data",
        _format_data_table(manifest),
        "## Scores on the test split",
        "Intervals are 95%, and allow for shots of one leaf erring together.",
        _format_domain_table(manifest, result, test_predictions),
        *_describe_extra_scores(result),
        "## The gate",
        _format_bullets(decision_lines),
        "## Settings",
        *map(escape_markdown, _describe_settings(spec, model_version)),
        "## Recall by class, on the test split",
        _format_recall_table(result),
    ]
    return "\n\n".join(paragraphs)


def _describe_training(config: RunConfig, manifest: Manifest, tags: dict[str, str]) -> str:
    description = config.network
    backbone = config.to_flat_dict().get("backbone")
    if backbone:
        description += f" on {backbone}"
    if getattr(config.model, "has_transformer", False):
        backbone_size = config.model.backbone_size or config.training.image_size
        description += f" at {backbone_size} px, with a frozen {config.model.transformer}"
    description += f" at {config.training.image_size} px"
    if getattr(config.model, "has_transformer", False) and config.model.tuned_blocks:
        description += f" and a fine-tuned copy of its last {config.model.tuned_blocks} blocks"
    if "warm_from" in tags:
        description += f", warm-started from version {tags['warm_from']}"
    if "distilled_from" in tags:
        description += f", distilled from version {tags['distilled_from']}"
    if "repeated_from" in tags:
        description += f", a repeat of version {tags['repeated_from']}"
    return (
        f"{description}. Dataset version {manifest.id}, seed {tags['seed']}, "
        f"plantlab {tags['code_version']}."
    )


def _describe_settings(spec: RunSpec, model_version: ModelVersion) -> list[str]:
    """Return the hyperparameters that a sweep selected, and then all others."""
    other_values = {
        name: value
        for name, value in spec.config.to_flat_dict().items()
        if name not in spec.hyperparameters and value is not None
    }
    paragraphs = [f"{format_hyperparameters(other_values)}."]
    if spec.hyperparameters:
        selection = f"The sweep selected {format_hyperparameters(spec.hyperparameters)}."
        paragraphs = [selection, f"The others are {paragraphs[0]}"]
    if not spec.teacher:
        paragraphs.append(f"To repeat it: plantlab train --from {model_version.version}")
    return paragraphs


def _list_limits(manifest: Manifest, result: EvaluationResult) -> list[str]:
    domains = " and ".join(sorted({record.domain for record in manifest.records}))
    limits = [
        f"The scores hold for {domains} photos like these. Expect far less on others.",
        f"It knows {len(manifest.classes)} classes. Another disease or a similar crop can still "
        "get one of them with the status ok.",
    ]
    if manifest.overlay_name:
        limits.append(format_overlay_notice(manifest))
    limits += get_synthetic_data_warnings(manifest.classes)
    for domain, domain_result in result.by_domain.items():
        low, high = domain_result.compute_accuracy_interval()
        if high - low > MAX_INTERVAL_WIDTH:
            image_count = domain_result.image_count
            limits.append(f"With {image_count} test photos, its {domain} accuracy is uncertain.")
        tested_classes = domain_result.compute_metrics_by_class()
        untested_classes = [name for name in manifest.classes if name not in tested_classes]
        if untested_classes:
            limits.append(f"Not tested on {domain} photos: {', '.join(untested_classes)}.")
    return limits


def _format_bullets(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def _format_data_table(manifest: Manifest) -> str:
    image_counts = Counter((record.domain, record.split) for record in manifest.records)
    rows = [
        [escape_markdown(domain), *(str(image_counts[domain, split]) for split in SPLITS)]
        for domain in sorted({domain for domain, _ in image_counts})
    ]
    return format_markdown_table(["Domain", *SPLITS], rows)


def _format_domain_table(
    manifest: Manifest, result: EvaluationResult, predictions: Predictions
) -> str:
    image_domains = np.array([record.domain for record in manifest.get_split("test")])
    rows = []
    for domain, domain_result in result.by_domain.items():
        domain_predictions = predictions.select_rows(image_domains == domain)
        statuses = domain_predictions.statuses
        is_correct = domain_result.is_correct
        is_ok = statuses == STATUS_OK
        rows.append(
            [
                escape_markdown(domain),
                _format_accuracy(domain_result),
                f"{domain_result.metrics['macro_f1']:.1%}",
                f"{compute_calibration_error(domain_predictions.confidences, is_correct):.3f}",
                f"{np.mean(statuses == STATUS_UNSURE):.0%}",
                f"{np.mean(statuses == STATUS_UNFAMILIAR):.0%}",
                f"{is_correct[is_ok].mean():.1%}" if is_ok.any() else "",
            ]
        )
    return format_markdown_table(DOMAIN_TABLE_HEADER, rows)


def _format_recall_table(result: EvaluationResult) -> str:
    """Return a table with a row for each class and a column for each domain."""
    columns = [
        domain_result.group_by_values(lambda record: record.labels)
        for domain_result in result.by_domain.values()
    ]
    rows = []
    for class_name in result.compute_metrics_by_class():
        cells = [
            _format_recall(column[class_name], class_name) if class_name in column else ""
            for column in columns
        ]
        rows.append([escape_markdown(class_name), *cells])
    return format_markdown_table(["Class", *map(escape_markdown, result.by_domain)], rows)


def _describe_extra_scores(result: EvaluationResult) -> list[str]:
    """Return paragraphs on multi-label images, the severity and the user's columns."""
    paragraphs = []
    if multi_label_result := result.select_multi_label_images():
        paragraphs.append(
            "A photo is correct only with all of its labels and no other. Of those with several: "
            f"{_format_accuracy(multi_label_result)}."
        )
    if severity := result.summarize_severity():
        paragraphs.append(format_severity_summary(severity))
    for column, subsets in result.by_column.items():
        rows = [
            [escape_markdown(value), _format_accuracy(subset), f"{subset.metrics['macro_f1']:.1%}"]
            for value, subset in subsets.items()
        ]
        header = [escape_markdown(column.capitalize()), "Accuracy", "Macro F1"]
        paragraphs.append(format_markdown_table(header, rows))
    return paragraphs


def _format_accuracy(result: EvaluationResult) -> str:
    interval = result.compute_accuracy_interval()
    return _format_estimate(result.metrics["accuracy"], interval, result.image_count)


def _format_recall(result: EvaluationResult, label: str) -> str:
    return _format_estimate(*result.compute_recall(label), result.image_count)


def _format_estimate(fraction: float, interval: tuple[float, float], image_count: int) -> str:
    return f"{fraction:.1%} ({interval[0]:.1%} to {interval[1]:.1%}) of {image_count}"
