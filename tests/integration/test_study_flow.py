"""A user-defined study that is interrupted, run again, and reported."""

import csv
import shutil
from types import SimpleNamespace

import pytest

from tests.support.custom_networks import NETWORK_NAME, write_source_files
from tests.support.interruption import interrupt_when

# The title and the first variant's name must be escaped in HTML, CSV and figures.
STUDY_DEFINITION = {
    "title": "<b>Mine</b>",
    "seeds": [1, 2],
    "variants": {
        "=EA <i>$x$": {"epochs": 1, "image_size": 32},
        "At random": {
            "network": NETWORK_NAME,
            "overlay": "random-7-1-2",
            "epochs": 2,
            "image_size": 32,
        },
        "Diverges": {"network": "pltransformer", "lr": 1e30, "image_size": 32},
    },
}


def read_cached_runs(workspace):
    """Return the content of each finished run's file, which includes its timings, by path."""
    return {path: path.read_text() for path in workspace.root.glob(".plantlab/studies/*/run.json")}


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def study(workspace_factory, ray_cluster):
    workspace = workspace_factory.create_with_dataset()
    write_source_files(workspace.root)
    # One worker takes the whole cluster, so that the runs end in order.
    workspace.update_params({"studies.custom": STUDY_DEFINITION, "sweep.cpus_per_trial": 2})
    workspace.update_params({"presets.debug.train.passes": 0.3})

    def has_finished_run():
        return read_cached_runs(workspace) and workspace.search_runs("status = 'FINISHED'")

    with interrupt_when(has_finished_run, 0.1):
        interrupted_result = workspace.run("study", "custom", expect_failure=True)
    runs_before_resume = read_cached_runs(workspace)
    result = workspace.run("study", "custom")
    return SimpleNamespace(
        workspace=workspace,
        interrupted_result=interrupted_result,
        runs_before_resume=runs_before_resume,
        result=result,
        report_directory=workspace.root / "study-results" / "custom",
    )


def test_study_without_a_name_lists_custom_and_built_in_studies(empty_workspace):
    empty_workspace.update_params({"studies.custom": STUDY_DEFINITION})

    lines = empty_workspace.run("study").stdout.splitlines()

    assert {"custom", "leakage", "ea-hfa"} <= {line.split()[0] for line in lines}


def test_misspelled_study_name_is_rejected_with_a_suggestion(empty_workspace):
    result = empty_workspace.run("study", "leakge", expect_failure=True)

    assert "'leakge'" in result.stderr
    assert "'leakage'" in result.stderr


def test_duration_is_estimated_before_training(study):
    output_before_training = study.interrupted_result.stderr.partition(": epoch 1/")[0]

    assert "will take about" in output_before_training


def test_finished_runs_are_not_trained_again(study):
    cached_runs = read_cached_runs(study.workspace)

    assert study.runs_before_resume
    assert study.runs_before_resume.items() <= cached_runs.items()
    assert len(cached_runs) == 4


def test_no_run_is_left_running(study):
    assert study.workspace.search_runs("status = 'RUNNING'") == []


def test_study_registers_no_model(study):
    assert not study.workspace.mlflow_client.search_registered_models()


def test_results_table_has_each_variant_that_trained(study):
    rows = read_table(study.report_directory / "tables/results.csv")

    assert [(row["Variant"], float(row["Runs"])) for row in rows] == [
        ("'=EA <i>$x$", 2),
        ("At random", 2),
    ]


def test_output_names_the_failed_runs(study):
    assert "Diverges, seed 1" in study.result.stdout


def test_runs_table_agrees_with_mlflow(study):
    rows = {row["Run"]: row for row in read_table(study.report_directory / "tables/runs.csv")}
    runs = study.workspace.search_runs(
        "tags.split_overlay = 'random-7-1-2' and status = 'FINISHED'"
    )

    assert runs
    for run in runs:
        reported_percentage = float(rows[run.info.run_name]["Test top-1"])
        logged_percentage = 100 * run.data.metrics["test_accuracy"]
        assert logged_percentage == pytest.approx(reported_percentage, abs=1e-3)


def test_tested_runs_store_their_predictions(study):
    runs = study.workspace.search_runs("metrics.test_accuracy >= 0")
    artifact_root = study.workspace.root / ".plantlab/mlflow/artifacts"

    assert runs
    for run in runs:
        rows = read_table(artifact_root / run.info.run_id / "artifacts/test/predictions.csv")
        accuracy = sum(int(row["correct"]) for row in rows) / len(rows)
        assert accuracy == pytest.approx(run.data.metrics["test_accuracy"])


def test_report_is_stored_in_mlflow(study):
    (parent_run,) = study.workspace.search_runs("tags.study = 'custom'")

    artifacts = study.workspace.mlflow_client.list_artifacts(parent_run.info.run_id, "report")

    expected_paths = {"report/report.html", "report/tables", "report/figures"}
    assert {artifact.path for artifact in artifacts} == expected_paths


def test_figures_are_pdf_files(study):
    assert (study.report_directory / "figures/curves.pdf").read_bytes().startswith(b"%PDF")


def test_report_page_is_self_contained(study, browser, tmp_path):
    page_path = shutil.copy(study.report_directory / "report.html", tmp_path)
    with browser.new_page() as page:
        page.goto(f"file://{page_path}")

        assert page.inner_text("h1") == "<b>Mine</b>"
        headings = set(page.locator("h3").all_inner_texts())
        assert {"Against =EA <i>$x$", "Cost", "t-SNE"} <= headings
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
