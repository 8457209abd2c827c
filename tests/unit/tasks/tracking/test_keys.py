"""Metric and tag keys for arbitrary class and domain names."""

from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, _validate_metric_name

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.results import EvaluationResult
from tasks.reporting.dvc_outputs import summarize_finalist
from tasks.tracking.keys import encode_key
from tasks.tracking.metrics import format_score_tags, get_class_metrics

KEY_PARTS = st.text("a_%+./ é\u0e48", max_size=3)


def evaluate_perfect_model(labels, domains):
    records = [
        ImageRecord(f"{label}{domain}", "", "", label, domain, group=f"{label}{domain}")
        for label in labels
        for domain in domains
    ]
    return EvaluationResult(records, [record.label for record in records])


@given(st.sets(st.tuples(KEY_PARTS, KEY_PARTS), min_size=20))
@example({("a", "x" * 300 + "1"), ("a", "x" * 300 + "2"), ("x" * 228, "y" * 20)})
@example({("a/b", "c"), ("a", "b/c"), ("a", ".."), ("a", ""), ("a", "_")})
def test_distinct_names_get_distinct_valid_keys(names):
    keys = {encode_key(*parts) for parts in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)
        assert len(f"winner_{key}_std") <= MAX_ENTITY_KEY_LENGTH


def test_safe_names_are_unchanged():
    for name in ("Tomato___Late_blight", "leaf curl-2", "晚疫病"):
        assert encode_key("val_f1", name) == f"val_f1/{name}"


def test_every_class_and_domain_has_a_distinct_metric_and_tag():
    result = evaluate_perfect_model(["50% sev", "50+ sev", "50_ sev"], ["farm #1", "farm (1"])

    f1_metrics, _ = get_class_metrics("val", result)

    assert len(f1_metrics) == 3 * (1 + 2)
    assert len(format_score_tags("test", result)) == len(result.metrics) * (1 + 2)


def test_standard_deviation_does_not_overwrite_a_domain():
    result = evaluate_perfect_model(["a", "b"], ["lab", "lab_std"])
    run = SimpleNamespace(mlflow_run_id="run")
    finalist = SimpleNamespace(validation=[result, result], runs=[run, run])

    metrics = summarize_finalist(finalist, {"run": result})

    assert metrics["val_accuracy/lab_std"] == 1
    assert metrics["val_accuracy/lab.std"] == 0
