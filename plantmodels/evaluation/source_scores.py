"""The scores of models on an evaluated source. Their keys are those of `evaluate --json`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plantmodels.common.iterables import group_by, group_by_keys
from plantmodels.evaluation.accuracy_comparison import compare_accuracy
from plantmodels.evaluation.calibration import compute_calibration_error
from plantmodels.evaluation.image_results import (
    EXCLUSION_REASONS,
    UNKNOWN_LABEL,
    ImageResult,
    ModelIdentity,
)
from plantmodels.evaluation.overlap import OVERLAP_KINDS
from plantmodels.evaluation.results import (
    NO_VALUE,
    EvaluationResult,
    compute_group_indices,
    compute_proportion_interval,
)
from plantmodels.evaluation.significance import apply_holm_correction
from plantmodels.inference.predictions import STATUS_OK, STATUS_UNFAMILIAR, STATUS_UNSURE

FORMAT_VERSION = 1
STATUSES = (STATUS_OK, STATUS_UNSURE, STATUS_UNFAMILIAR)

Scores = dict[str, Any]
Subsets = dict[str, list[ImageResult]]


def score_source(
    results: Sequence[ImageResult], models: Sequence[ModelIdentity], columns: Sequence[str] = ()
) -> Scores:
    """Score each of `models`, also by the user's `columns`, and compare each with the first."""
    return {
        "format": FORMAT_VERSION,
        "photos": len(results),
        "models": [
            _score_model(results, index, model, columns) for index, model in enumerate(models)
        ],
        "comparisons": [
            _compare_models(results, models, index, columns) for index in range(1, len(models))
        ],
    }


def _score_model(
    results: Sequence[ImageResult], model_index: int, model: ModelIdentity, columns: Sequence[str]
) -> Scores:
    def score_subsets(subsets: Subsets) -> Scores:
        return {
            value: _score_subset(subset, model_index, model) for value, subset in subsets.items()
        }

    results_by_reason = group_by(results, lambda result: result.get_exclusion_reason(model))
    scored_results = results_by_reason.get("", [])
    unknown_results = results_by_reason.get(UNKNOWN_LABEL, [])
    return {
        "name": model.name,
        "version": model.version,
        "scored": len(scored_results),
        "left_out": {
            reason: len(results_by_reason.get(reason, ())) for reason in EXCLUSION_REASONS
        },
        "overlap": _score_overlap(results, model_index, model),
        "overall": _score_subset(scored_results, model_index, model) if scored_results else None,
        "by_domain": score_subsets(_group_by_domain(scored_results)),
        "by_column": {
            name: score_subsets(_group_by_column(scored_results, name)) for name in columns
        },
        "accuracy_with_unknown_labels": _compute_accuracy(
            [*scored_results, *unknown_results], model_index
        ),
        "unknown": _score_unknown(unknown_results, model_index) if unknown_results else None,
        "by_unknown_label": {
            label: _score_unknown(label_results, model_index)
            for label, label_results in _group_by_label(unknown_results).items()
            if label not in model.classes
        },
    }


def _score_overlap(
    results: Sequence[ImageResult], model_index: int, model: ModelIdentity
) -> Scores:
    seen_results = [result for result in results if model_index in result.overlaps]
    kind_counts = Counter(result.overlaps[model_index].kind for result in seen_results)
    known_results = [
        result for result in seen_results if model.classes.issuperset(result.record.labels)
    ]
    return {
        "checked": model.is_overlap_checked,
        "photos": len(seen_results),
        "by_kind": {kind: kind_counts[kind] for kind in OVERLAP_KINDS},
        "accuracy": _compute_accuracy(known_results, model_index),
    }


def _score_subset(results: Sequence[ImageResult], model_index: int, model: ModelIdentity) -> Scores:
    """Score images whose labels the model knows."""

    def compute_recall_interval(label: str, subset: Sequence[ImageResult]) -> tuple[float, float]:
        return _compute_interval(
            subset, lambda result: label in result.predictions[model_index].diagnosis.labels
        )

    evaluation = _create_evaluation(results, model_index, model.severity_grades)
    class_metrics = evaluation.compute_metrics_by_class()
    confidences = np.array([result.predictions[model_index].confidence for result in results])
    statuses = np.array([result.predictions[model_index].status for result in results])
    return {
        "photos": len(results),
        "groups": len({result.record.group for result in results}),
        **evaluation.metrics,
        "accuracy_interval": _compute_interval(
            results, lambda result: result.is_correct(model_index)
        ),
        "calibration_error": compute_calibration_error(confidences, evaluation.is_correct),
        "mean_confidence": float(confidences.mean()),
        "by_status": {
            status: {
                "photos": int((statuses == status).sum()),
                "accuracy": _compute_mean(evaluation.is_correct[statuses == status]),
                "mean_confidence": _compute_mean(confidences[statuses == status]),
            }
            for status in STATUSES
        },
        "by_class": {
            label: class_metrics[label]
            | {"recall_interval": compute_recall_interval(label, label_results)}
            for label, label_results in _group_by_label(results).items()
        },
        "classes": evaluation.classes,
        "confusion": evaluation.confusion_matrix.tolist(),
        "severity": evaluation.summarize_severity(),
    }


def _score_unknown(results: Sequence[ImageResult], model_index: int) -> Scores:
    """Score images whose labels the model does not know. The right status is `unfamiliar`."""
    predictions = [result.predictions[model_index] for result in results]
    status_counts = Counter(prediction.status for prediction in predictions)
    return {
        "photos": len(results),
        **{status: status_counts[status] / len(results) for status in STATUSES},
        "unfamiliar_interval": _compute_interval(
            results, lambda result: result.predictions[model_index].status == STATUS_UNFAMILIAR
        ),
        "predictions": dict(Counter(prediction.label for prediction in predictions).most_common()),
    }


def _compare_models(
    results: Sequence[ImageResult],
    models: Sequence[ModelIdentity],
    second_index: int,
    columns: Sequence[str],
) -> Scores:
    """Compare the model at `second_index` with the first, on the labels that both know.

    `either_knows` adds the labels that only one knows, which are errors of the other.
    """

    def compare_subset(subset: Sequence[ImageResult]) -> Scores:
        first = _create_evaluation(subset, 0)
        second = _create_evaluation(subset, second_index)
        comparison = compare_accuracy(first, second)
        return {
            "photos": len(subset),
            "first_accuracy": first.metrics["accuracy"],
            "second_accuracy": second.metrics["accuracy"],
            "difference": comparison.difference,
            "difference_interval": comparison.interval,
            "only_first_correct": comparison.first_only_count,
            "only_second_correct": comparison.second_only_count,
            "p_value": comparison.p_value,
        }

    def compare_subsets(subsets: Subsets) -> dict[str, Scores]:
        comparisons = {value: compare_subset(subset) for value, subset in subsets.items()}
        p_values = apply_holm_correction([scores["p_value"] for scores in comparisons.values()])
        for scores, p_value in zip(comparisons.values(), p_values, strict=True):
            scores["p_value"] = float(p_value)
        return comparisons

    pair = (models[0], models[second_index])
    either_results = [
        result for result in results if not all(map(result.get_exclusion_reason, pair))
    ]
    both_results = [
        result for result in either_results if not any(map(result.get_exclusion_reason, pair))
    ]
    has_other_labels = len(either_results) > len(both_results)
    return {
        "first_version": pair[0].version,
        "second_version": pair[1].version,
        "overall": compare_subset(both_results) if both_results else None,
        "either_knows": compare_subset(either_results) if has_other_labels else None,
        "by_domain": compare_subsets(_group_by_domain(both_results)),
        "by_class": compare_subsets(_group_by_label(both_results)),
        "by_column": {
            name: compare_subsets(_group_by_column(both_results, name)) for name in columns
        },
    }


def _create_evaluation(
    results: Sequence[ImageResult], model_index: int, severity_grades: Sequence[str] = ()
) -> EvaluationResult:
    return EvaluationResult(
        [result.record for result in results],
        [result.predictions[model_index].diagnosis for result in results],
        severity_grades,
    )


def _compute_interval(
    results: Sequence[ImageResult], is_success: Callable[[ImageResult], bool]
) -> tuple[float, float]:
    """Return the 95% interval of a fraction of `results`. Copies of one shot do not narrow it."""
    records = [result.record for result in results]
    return compute_proportion_interval(
        np.array([is_success(result) for result in results]),
        compute_group_indices(records),
        distinct_count=len({record.duplicate_cluster_id for record in records}),
    )


def _compute_accuracy(results: Sequence[ImageResult], model_index: int) -> float | None:
    return _compute_mean(np.array([result.is_correct(model_index) for result in results]))


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _group_by_domain(results: Sequence[ImageResult]) -> Subsets:
    return group_by_keys(results, lambda result: [result.record.domain])


def _group_by_label(results: Sequence[ImageResult]) -> Subsets:
    return group_by_keys(results, lambda result: result.record.labels)


def _group_by_column(results: Sequence[ImageResult], name: str) -> Subsets:
    return group_by_keys(results, lambda result: [result.record.get_column(name) or NO_VALUE])
