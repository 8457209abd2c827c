"""Convert evaluation results to MLflow metrics, tags and JSON artifacts."""

from typing import Any

from plantmodels.evaluation.results import EvaluationResult
from tasks.tracking.keys import encode_key


def get_summary_metrics(split: str, result: EvaluationResult) -> dict[str, float]:
    """Return metrics such as `test_accuracy`, and `test_accuracy/field` for each domain."""
    metrics = {f"{split}_{name}": value for name, value in result.metrics.items()}
    for domain, domain_result in result.by_domain.items():
        for name, value in domain_result.metrics.items():
            metrics[encode_key(f"{split}_{name}", domain)] = value
    return metrics


def format_score_tags(split: str, result: EvaluationResult) -> dict[str, str]:
    """Return the summary metrics as the tags of a model version."""
    return {name: f"{value:.4f}" for name, value in get_summary_metrics(split, result).items()}


def get_class_metrics(
    split: str, result: EvaluationResult
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each class's F1 as MLflow metrics, and the content of `<split>/scores.json`.

    With several domains, each class also has an F1 metric for each domain.
    """
    results_by_prefix = {f"{split}_f1": result}
    if len(result.by_domain) > 1:
        for domain, domain_result in result.by_domain.items():
            results_by_prefix[f"{split}_f1_{domain}"] = domain_result
    f1_metrics = {
        encode_key(prefix, class_name): class_metrics["f1"]
        for prefix, prefix_result in results_by_prefix.items()
        for class_name, class_metrics in prefix_result.compute_metrics_by_class().items()
    }
    domain_details = {
        domain: domain_result.metrics | _serialize_class_details(domain_result)
        for domain, domain_result in result.by_domain.items()
    }
    scores = _serialize_class_details(result) | {"by_domain": domain_details}
    if result.severity:
        scores["severity"] = result.summarize_severity()
    return f1_metrics, scores


def get_column_metrics(split: str, result: EvaluationResult) -> dict[str, float]:
    """Return metrics such as `test_accuracy_by/farm/hill`, for the user's columns."""
    return {
        encode_key(f"{split}_{name}_by", column, value): subset.metrics[name]
        for column, subsets in result.by_column.items()
        for value, subset in subsets.items()
        for name in ("accuracy", "macro_f1")
    }


def _serialize_class_details(result: EvaluationResult) -> dict[str, Any]:
    return {
        "by_class": result.compute_metrics_by_class(),
        "classes": result.classes,
        "confusion": result.confusion_matrix.tolist(),
    }
