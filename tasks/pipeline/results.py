"""Publish a flow's test scores, model cards and leaderboard."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from prefect.artifacts import create_markdown_artifact

from plantmodels.audit.leakage import format_overlay_notice
from plantmodels.common.errors import InfrastructureError
from plantmodels.data.synthetic import get_synthetic_data_warnings
from plantmodels.evaluation.gate import GateDecision
from plantmodels.evaluation.results import EvaluationResult, format_severity_summary
from plantmodels.inference.predictions import Predictions
from tasks.common.formatting import format_hyperparameters
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.promotion import GateDecisions
from tasks.pipeline.registration import RegisteredCandidate
from tasks.pipeline.session import FlowSession
from tasks.registry.model_registry import describe_alias, format_override_hint
from tasks.reporting.dvc_outputs import summarize_finalist, write_dvc_outputs
from tasks.reporting.leaderboard import Leaderboard
from tasks.reporting.model_card import render_model_card
from tasks.reporting.notes import describe_sweep
from tasks.runs.ranking import Finalist
from tasks.services.endpoints import find_running_services
from tasks.tracking.evaluation import log_evaluation, log_test_predictions
from tasks.tracking.metrics import format_score_tags

WINNER_VERSION_TAG = "winner_version"
MAX_DESCRIPTION_LENGTH = 7900  # MLflow limits a tag to 8,000 characters


class PublishedResults(NamedTuple):
    """What a report shares with the leaderboard."""

    test_predictions: dict[str, Predictions]  # by MLflow run id
    conclusion: list[str]


@retried_task
def publish_results(
    session: FlowSession,
    finalists: list[Finalist],
    models: list[RegisteredCandidate],
    decisions: GateDecisions,
    test_predictions: dict[str, Predictions],
    view_urls: dict[str, str],
    alias: str,
    findings: Sequence[str],
) -> PublishedResults:
    """Log the test scores, write the model cards, and publish the leaderboard. Idempotent.

    Args:
        test_predictions: By MLflow run id.
        view_urls: More links for the leaderboard, by title.
        alias: The one that the winner challenged.
        findings: A sweep's sentences on its hyperparameters, for the conclusion.
    """
    tracker = session.tracker
    parent_run_id = session.run_logger.parent_run_id
    overlay_name = session.manifest.overlay_name
    winner = finalists[0]
    test_records = session.manifest.get_split("test")
    test_results = {
        run_id: EvaluationResult.from_predictions(test_records, predictions)
        for run_id, predictions in test_predictions.items()
    }
    winner_run_id = winner.best_run.mlflow_run_id
    winner_result = test_results[winner_run_id]
    winner_predictions = test_predictions[winner_run_id]
    for run_id, predictions in (test_predictions | {parent_run_id: winner_predictions}).items():
        log_test_predictions(tracker, run_id, session.manifest, predictions)
    for run_id, result in (test_results | {parent_run_id: winner_result}).items():
        log_evaluation(tracker, run_id, "test", result, overlay_name)
    summary = summarize_finalist(winner, test_results)
    tracker.log_metrics(parent_run_id, {f"winner_{key}": value for key, value in summary.items()})
    tracker.client.set_tag(parent_run_id, WINNER_VERSION_TAG, models[0].version)

    for model in models:
        run_id = model.run.mlflow_run_id
        test_tags = format_score_tags("test", test_results[run_id])
        session.registry.set_version_tags(model.version, test_tags)
        model_card = render_model_card(
            session.registry.get_version(model.version),
            model.run.spec,
            session.manifest,
            test_predictions[run_id],
            decisions[model.version],
        )
        session.registry.save_model_card(model.version, model_card)

    links = {
        finalist.name: tracker.get_run_url(finalist.best_run.mlflow_run_id)
        for finalist in finalists
    }
    links |= {"Parent run": tracker.get_run_url(parent_run_id), **view_urls}
    decision = decisions[models[0].version][alias]
    conclusion = _describe_winner(session, models[0], alias, decision, winner_result)
    next_command = (
        f"Next, score it on other photos: `plantlab evaluate SOURCE --model {models[0].version}`."
    )
    conclusion += [*findings, next_command]
    notes = _create_notes(session, finalists, winner_result)
    _publish_leaderboard(session, Leaderboard(conclusion, finalists, test_results, notes, links))

    spec = winner.best_run.spec
    if spec.stage == "confirm":  # these files are outputs of the sweep stage in dvc.yaml
        output_directory = session.workspace.sweep_results_directory
        write_dvc_outputs(output_directory, winner, test_results, overlay_name)
    if spec.has_shared_checkpoint:  # the model is registered, so the checkpoint is not needed
        with suppress(InfrastructureError):  # a leftover checkpoint only takes space
            session.artifact_store.delete(spec.checkpoint_key)
    return PublishedResults(test_predictions, conclusion)


def _publish_leaderboard(session: FlowSession, leaderboard: Leaderboard) -> None:
    client = session.tracker.client
    parent_run_id = session.run_logger.parent_run_id
    markdown = leaderboard.to_markdown()
    client.log_text(parent_run_id, markdown, "leaderboard.md")
    client.set_tag(parent_run_id, "mlflow.note.content", markdown[:MAX_DESCRIPTION_LENGTH])
    create_markdown_artifact(markdown, key="leaderboard", description="The finalists")
    leaderboard.print_to_terminal()


def _describe_winner(
    session: FlowSession,
    winner: RegisteredCandidate,
    alias: str,
    decision: GateDecision,
    test_result: EvaluationResult,
) -> list[str]:
    """Return sentences on the winner's test score and settings, and on whether it took `alias`."""
    manifest = session.manifest
    spec = winner.run.spec
    aliased_version = session.registry.get_aliases().get(alias)
    role = describe_alias(alias)
    title = role if aliased_version == winner.version else "winner"
    lines = [format_overlay_notice(manifest)] if manifest.overlay_name else []
    lines.append(
        f"The {title} is version {winner.version} ({spec.name}): {_format_accuracy(test_result)}."
    )
    if len(test_result.by_domain) > 1:
        for domain, domain_result in test_result.by_domain.items():
            lines.append(f"Domain {domain}: {_format_accuracy(domain_result)}.")
    if multi_label_result := test_result.select_multi_label_images():
        lines.append(f"With several labels, all needed: {_format_accuracy(multi_label_result)}.")
    if severity := test_result.summarize_severity():
        lines.append(format_severity_summary(severity))
    if spec.hyperparameters:
        lines.append(f"It has {format_hyperparameters(spec.hyperparameters)}.")
    if not aliased_version:
        lines.append(f"There is no {role} ({decision.reason}).")
        if not manifest.overlay_name:
            lines.append(format_override_hint(winner.version, alias))
    elif aliased_version != winner.version:
        lines.append(f"The {role} stays ({decision.reason}).")
    return lines


def _create_notes(
    session: FlowSession, finalists: list[Finalist], test_result: EvaluationResult
) -> list[str]:
    """Return the lines under the leaderboard's table. `test_result` is the winner's."""
    manifest = session.manifest
    notes = ["F1 is the mean over classes; ± is the standard deviation over seeds."]
    notes += describe_sweep(finalists)
    tested_classes = test_result.compute_metrics_by_class()
    untested_classes = [name for name in manifest.classes if name not in tested_classes]
    if untested_classes:
        notes.append(
            f"These classes have too few photos to be tested: {', '.join(untested_classes)}."
        )
    notes += get_synthetic_data_warnings(manifest.classes)
    if session.tracker.is_local and "mlflow" not in find_running_services(session.workspace):
        notes.append("The links open once `plantlab up` is running.")
    return notes


def _format_accuracy(result: EvaluationResult) -> str:
    low, high = result.compute_accuracy_interval()
    return (
        f"{result.metrics['accuracy']:.1%} on {result.image_count} test photos "
        f"(95% interval {low:.1%} to {high:.1%})"
    )
