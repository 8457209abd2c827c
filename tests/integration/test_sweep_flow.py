"""What one completed sweep of both networks has recorded. These tests only read it."""

import json

import mlflow.pyfunc
import pandas as pd
import pytest

from tests.support.flow_state import list_flow_directories, list_logged_steps

EPOCHS_BY_NETWORK = {"ea-hfa": [1, 2, 3], "pltransformer": [1, 2, 3, 4, 5, 6]}


@pytest.fixture(scope="module")
def parent_run(completed_sweep):
    (run,) = completed_sweep.search_runs("tags.stage = 'sweep'")
    return run


@pytest.fixture(scope="module")
def trials(completed_sweep):
    return completed_sweep.search_runs("tags.stage = 'search'")


@pytest.fixture(scope="module")
def finalists(completed_sweep):
    runs = completed_sweep.search_runs("tags.stage = 'confirm'")
    assert runs
    return runs


@pytest.fixture(scope="module")
def sweep_stdout(completed_sweep):
    return (completed_sweep.root.parent / "stdout.txt").read_text()


def test_every_run_is_a_child_of_the_finished_parent(parent_run, trials, finalists):
    parent_ids = {run.data.tags["mlflow.parentRunId"] for run in trials + finalists}

    assert parent_ids == {parent_run.info.run_id}
    assert parent_run.info.status == "FINISHED"


def test_each_trial_has_the_mlflow_status_of_its_outcome(trials):
    assert len(trials) == 8
    assert {(run.data.tags["outcome"], run.info.status) for run in trials} == {
        ("completed", "FINISHED"),
        ("pruned", "KILLED"),
        ("failed", "FAILED"),
    }


def test_diverged_trial_records_its_error(trials):
    (failed_trial,) = [run for run in trials if run.info.status == "FAILED"]

    assert float(failed_trial.data.params["lr"]) == 1e30
    assert "Non-finite loss" in failed_trial.data.tags["error"]


def test_published_hyperparameters_are_trained_to_the_end(trials):
    baselines = [run for run in trials if "papers_setting" in run.data.tags]
    params = {run.data.params["network"]: run.data.params for run in baselines}

    assert [run.info.status for run in baselines] == ["FINISHED", "FINISHED"]
    assert params["pltransformer"]["dilations"] == "1,2,3"
    assert params["ea-hfa"]["k"] == "256,128,64,32"
    assert [float(params["ea-hfa"][key]) for key in ("alpha", "t_start", "t_end")] == [0.4, 10, 1]


def test_each_finalist_is_trained_with_each_seed(finalists):
    assert sorted((run.data.params["network"], run.data.params["seed"]) for run in finalists) == [
        ("ea-hfa", "123"),
        ("ea-hfa", "42"),
        ("pltransformer", "123"),
        ("pltransformer", "42"),
    ]


def test_finalists_record_the_dataset_and_code_versions(completed_sweep, finalists):
    index = json.loads((completed_sweep.root / "dataset-versions/index.json").read_text())

    for run in finalists:
        assert run.data.tags["dataset_version"] == index["versions"][-1]["id"]
        assert "+" in run.data.tags["code_version"]


@pytest.mark.parametrize("metric", ["val_loss", "val_accuracy/lab"])
def test_finalists_log_each_epoch_once(completed_sweep, finalists, metric):
    for run in finalists:
        steps = list_logged_steps(completed_sweep.mlflow_client, run.info.run_id, metric)
        assert steps == EPOCHS_BY_NETWORK[run.data.params["network"]]


def test_finalists_have_class_scores_and_a_confusion_matrix(completed_sweep, finalists):
    for run in finalists:
        artifacts = completed_sweep.mlflow_client.list_artifacts(run.info.run_id, "test")
        assert "test/confusion_matrix.png" in [artifact.path for artifact in artifacts]
        assert "test_f1/synthetic_healthy" in run.data.metrics


def test_trials_are_not_scored_on_the_gate_or_test_split(trials):
    metric_names = {name for run in trials for name in run.data.metrics}

    assert "val_loss" in metric_names
    assert not [name for name in metric_names if name.startswith(("test", "gate"))]


def test_test_split_is_scored_once_and_after_registration(completed_sweep, finalists):
    registration_time = completed_sweep.get_model_version(2).creation_timestamp

    for run in finalists:
        client = completed_sweep.mlflow_client
        (score,) = client.get_metric_history(run.info.run_id, "test_accuracy")
        assert score.timestamp > registration_time


def test_each_network_gets_an_alias(completed_sweep):
    assert set(completed_sweep.get_aliases()) == {"champion", "best-ea-hfa", "best-pltransformer"}


def test_network_with_the_best_mean_validation_score_is_the_champion(completed_sweep, finalists):
    scores = pd.DataFrame(run.data.params | run.data.metrics for run in finalists)
    mean_scores = scores.groupby("network")["val_macro_f1"].mean()

    champion_network = completed_sweep.get_model_version("champion").tags["network"]
    assert mean_scores[champion_network] == mean_scores.max()


def test_output_links_to_the_champion_run_and_the_report(completed_sweep, sweep_stdout):
    assert f"/runs/{completed_sweep.get_model_version('champion').run_id}" in sweep_stdout
    assert str(completed_sweep.root / "sweep-results/report/report.html") in sweep_stdout


def test_output_warns_that_the_images_are_synthetic(sweep_stdout):
    assert "synthetic" in sweep_stdout


def test_completed_sweep_keeps_only_what_an_extension_reuses(completed_sweep):
    (flow_directory,) = completed_sweep.root.glob(".plantlab/flows/*")

    assert list_flow_directories(completed_sweep.root) == []
    assert {path.name for path in flow_directory.iterdir() if path.is_dir()} == {"models", "runs"}


def test_report_has_a_row_for_each_finalist_and_each_trial(completed_sweep):
    tables_directory = completed_sweep.root / "sweep-results/report/tables"

    assert len(pd.read_csv(tables_directory / "results.csv")) == 2
    assert len(pd.read_csv(tables_directory / "trials-1.csv")) == 4
    assert len(pd.read_csv(tables_directory / "trials-2.csv")) == 4


def test_each_summary_opens_with_the_conclusion(completed_sweep, parent_run, sweep_stdout):
    report_directory = completed_sweep.root / "sweep-results/report"
    page = (report_directory / "report.html").read_text("utf-8")
    for text in (page, parent_run.data.tags["mlflow.note.content"], sweep_stdout):
        conclusion, _ = text.split("Test F1" if text is not page else "<nav>", 1)
        assert "The champion is version" in conclusion
        assert "too few trials to tell whether alpha matters" in conclusion
        assert "plantlab evaluate" in conclusion
    effects = pd.read_csv(report_directory / "tables/effects-1.csv")
    assert {"k", "alpha", "t_start"} <= set(effects["Hyperparameter"])


def test_report_has_hyperparameter_and_feature_figures(completed_sweep):
    figures_directory = completed_sweep.root / "sweep-results/report/figures"

    assert {"effects-1.pdf", "features.pdf"} <= {path.name for path in figures_directory.iterdir()}


@pytest.fixture(scope="module")
def predictions(completed_sweep, tmp_path_factory):
    """The champion's rows for the 240 sample images, then for one file that is not an image."""
    directory = tmp_path_factory.mktemp("unreadable")
    (directory / "broken.jpg").write_text("x")
    return completed_sweep.read_table("predict", "photos", directory)


def test_champion_classifies_the_sample(predictions):
    image_rows = predictions[:-1]

    assert len(image_rows) == 240
    assert sum(row["label"] in row["path"] for row in image_rows) > 0.75 * len(image_rows)


def test_predict_reports_an_unreadable_file(predictions):
    assert predictions[-1]["status"] == "unreadable"
    assert predictions[-1]["label"] == ""


def test_pyfunc_model_agrees_with_predict(completed_sweep, predictions):
    rows = predictions[:-1:20]
    images = [(completed_sweep.root / row["path"]).read_bytes() for row in rows]
    model = mlflow.pyfunc.load_model(completed_sweep.get_model_version("champion").source)

    outputs = model.predict(pd.DataFrame({"image": images}))

    assert list(outputs["label"]) == [row["label"] for row in rows]
