"""Generate the HTML report of a sweep or a study, and publish it."""

import logging
import shutil
import tempfile
from functools import partial
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from plantmodels.common.iterables import group_by
from plantmodels.evaluation.cost import measure_cost
from plantmodels.evaluation.evaluators import (
    Evaluator,
    EvaluatorFailure,
    predict_split,
    try_evaluator,
)
from plantmodels.evaluation.faithfulness import evaluate_test_faithfulness
from plantmodels.evaluation.visualization import visualize_model
from plantmodels.inference.predictions import Predictions
from tasks.common.console import print_lines, print_table
from tasks.config.studies import Study, load_study, load_study_definitions
from tasks.pipeline.decorators import pipeline_task, retried_task
from tasks.pipeline.results import PublishedResults
from tasks.pipeline.session import FlowSession
from tasks.reporting.contents import Report, RunEvaluation, VariantSummary
from tasks.reporting.findings import EffectsByNetwork
from tasks.reporting.html_report import REPORT_FILE_NAME, write_report
from tasks.reporting.measurement_tables import create_faithfulness_tables
from tasks.reporting.notes import describe_runs, describe_study, describe_sweep
from tasks.reporting.published import identify_paper_dataset, list_protocol_differences
from tasks.reporting.score_tables import create_main_tables
from tasks.runs.ranking import Finalist, select_successful_runs
from tasks.runs.result import RunResult
from tasks.tracking.evaluation import log_scores, log_test_predictions

logger = logging.getLogger(__name__)


@pipeline_task
def generate_sweep_report(
    session: FlowSession,
    finalists: list[Finalist],
    trials: list[RunResult],
    effects: EffectsByNetwork,
    results: PublishedResults,
) -> None:
    """Write `sweep-results/report`."""
    predictions = {
        run.spec.model_key: results.test_predictions[run.mlflow_run_id]
        for finalist in finalists
        for run in finalist.runs
    }
    variants = [
        _summarize_variant(session, finalist.name, finalist.runs, predictions)
        for finalist in finalists
    ]
    by_network = group_by(variants, lambda variant: variant.best_result.run.spec.config.network)
    _add_visualizations(session, [network_variants[0] for network_variants in by_network.values()])
    notes = [
        *describe_sweep(finalists),
        *describe_runs(variants, [], session.run_logger.tags),
    ]
    trials_by_network = group_by(trials, lambda trial: trial.spec.config.network)
    report = Report(
        f"A sweep of {session.settings.name}",
        variants,
        notes,
        trials=trials_by_network,
        effects=effects,
        conclusion=results.conclusion,
    )
    _publish_report(session, report, session.workspace.sweep_results_directory / "report")


@pipeline_task
def generate_study_report(
    session: FlowSession, study: Study, runs_by_variant: dict[str, list[RunResult]]
) -> None:
    """Evaluate a study's runs, print its main tables, and write `study-results/<name>`."""
    all_runs = [run for runs in runs_by_variant.values() for run in runs]
    successful_runs = select_successful_runs(all_runs)
    predictions = _evaluate_runs(session, partial(predict_split, "test"), successful_runs)
    variants = [
        _summarize_variant(session, name, select_successful_runs(runs), predictions)
        for name, runs in runs_by_variant.items()
        if any(run.status != "failed" for run in runs)
    ]
    _log_missing_test_scores(session, variants)
    _add_visualizations(session, variants)
    if study.definition.faithfulness:
        _add_faithfulness(session, variants, successful_runs)
    best_runs = [variant.best_result.run for variant in variants]
    costs = _try_evaluator(session, measure_cost, "cost", best_runs, serial=True)
    published = study.definition.published.get(identify_paper_dataset(session.manifest), {})
    for variant in variants:
        variant.cost = costs.get(variant.best_result.run.spec.model_key)
        variant.published_accuracy = str(published.get(variant.name, ""))

    notes = describe_runs(variants, all_runs, session.run_logger.tags)
    notes += describe_study(study, published)
    protocol = _list_protocol_differences(session, study) if published else []
    for table in [*create_main_tables(variants), *create_faithfulness_tables(variants)]:
        if table:
            print_table(table.header, [list(map(str, row)) for row in table.rows], table.title)
    print_lines([*notes, *protocol])
    session.tracker.client.set_tag(session.run_logger.parent_run_id, "study", study.name)
    report = Report(study.definition.title or study.name, variants, notes, protocol)
    _publish_report(session, report, session.workspace.study_results_directory / study.name)


@retried_task
def upload_report(session: FlowSession, report_directory: Path) -> None:
    """Store a report with the parent run, so that MLflow keeps every report."""
    parent_run_id = session.run_logger.parent_run_id
    session.tracker.client.log_artifacts(parent_run_id, str(report_directory), "report")


def _summarize_variant(
    session: FlowSession, name: str, runs: list[RunResult], predictions: dict[str, Predictions]
) -> VariantSummary:
    """Summarize `runs`, given their test `predictions` by model key."""
    evaluations = [
        RunEvaluation(
            run, session.run_logger.get_manifest(run.spec), predictions[run.spec.model_key]
        )
        for run in runs
    ]
    variant = VariantSummary(name, evaluations)
    run_id = variant.best_result.run.mlflow_run_id
    if run_id:
        variant.mlflow_url = session.tracker.get_run_url(run_id)
    return variant


def _log_missing_test_scores(session: FlowSession, variants: list[VariantSummary]) -> None:
    """Log test scores to the runs that lack them. A cached run may have them already."""
    tracker = session.tracker
    for variant in variants:
        for result in variant.results:
            run_id = result.run.mlflow_run_id
            if run_id and "test_accuracy" not in tracker.client.get_run(run_id).data.metrics:
                log_test_predictions(tracker, run_id, result.manifest, result.predictions)
                log_scores(tracker, run_id, "test", result.test)


def _add_visualizations(session: FlowSession, variants: list[VariantSummary]) -> None:
    best_runs = [variant.best_result.run for variant in variants]
    visualizations = _try_evaluator(session, visualize_model, "maps and features", best_runs)
    for variant in variants:
        variant.visualization = visualizations.get(variant.best_result.run.spec.model_key)


def _add_faithfulness(
    session: FlowSession, variants: list[VariantSummary], runs: list[RunResult]
) -> None:
    scores = _try_evaluator(session, evaluate_test_faithfulness, "points", runs)
    for variant in variants:
        model_keys = [result.run.spec.model_key for result in variant.results]
        variant.faithfulness = [scores[key] for key in model_keys if scores.get(key)]


def _try_evaluator(
    session: FlowSession,
    evaluator: Evaluator,
    section_name: str,
    runs: list[RunResult],
    serial: bool = False,
) -> dict[str, Any]:
    """Like `_evaluate_runs`, but log and omit failures, so that the report is still written."""
    results = _evaluate_runs(session, partial(try_evaluator, evaluator), runs, serial)
    for run in runs:
        result = results.get(run.spec.model_key)
        if isinstance(result, EvaluatorFailure):
            logger.warning(
                "The report lacks the %s of %s (%s).", section_name, run.spec.name, result.cause
            )
            del results[run.spec.model_key]
            session.executor.release_workers()  # a CUDA error persists until its process exits
    return results


def _evaluate_runs(
    session: FlowSession, evaluator: Evaluator, runs: list[RunResult], serial: bool = False
) -> dict[str, Any]:
    """Apply `evaluator` to the model of each of `runs`, and return the results by model key."""
    dataset_versions = {run.spec.model_key: run.spec.dataset_version for run in runs}
    return session.executor.evaluate_models(evaluator, dataset_versions, serial)


def _list_protocol_differences(session: FlowSession, study: Study) -> list[str]:
    """Compare `study` with the built-in study of the same name under the `paper` preset."""
    with as_file(files("tasks.common") / "template" / "params.yaml") as template_path:
        if study.name not in load_study_definitions(template_path):
            return []
        paper_study = load_study(template_path, study.name, "paper", ())
    return list_protocol_differences(study, paper_study, session.manifest)


def _publish_report(session: FlowSession, report: Report, output_directory: Path) -> None:
    """Write `report`, and replace the previous one only once it is complete."""
    temporary_root = session.workspace.get_state_directory("scratch")
    with tempfile.TemporaryDirectory(dir=temporary_root) as temporary_directory:
        report_directory = Path(temporary_directory, "report")
        write_report(report, session.dataset_store, report_directory)
        for subdirectory in ("tables", "figures"):
            for suffix in ("csv", "tex", "pdf", "jpg"):
                for stale_path in (output_directory / subdirectory).glob(f"*.{suffix}"):
                    stale_path.unlink()
        shutil.copytree(report_directory, output_directory, dirs_exist_ok=True)
        (output_directory / ".gitignore").write_text("*\n")  # the report shows the user's images
        page_path = output_directory / REPORT_FILE_NAME
        print_lines([f"Report: {page_path}"])
        upload_report(session, report_directory)
