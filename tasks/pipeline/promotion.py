"""The promotion gate: compare registered challengers with incumbents, and move aliases."""

import json
import logging
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from plantmodels.evaluation.batch_audit import BatchSample, select_batch_sample
from plantmodels.evaluation.gate import (
    OUTCOME_INCOMPARABLE,
    GateDecision,
    evaluate_challenger,
    evaluate_first_model,
)
from plantmodels.evaluation.selection_evaluator import predict_selection
from plantmodels.inference.predictions import Predictions
from tasks.common.events import emit_event
from tasks.datasets.ingestion_state import IngestionState
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.evaluation import predict_gate_with_versions, stage_registered_model
from tasks.pipeline.registration import RegisteredCandidate
from tasks.pipeline.repetition import REPEATED_FROM_TAG
from tasks.pipeline.session import FlowSession
from tasks.registry.aliases import TRIGGER_GATE, complete_interrupted_move, move_alias
from tasks.registry.model_registry import CHAMPION, get_best_alias, get_verdict_tag
from tasks.registry.promotion_lock import acquire_promotion_lock
from tasks.tracking.unlabeled import load_unlabeled_hashes

logger = logging.getLogger(__name__)

MAX_TAG_LENGTH = 5000

GateDecisions = dict[str, dict[str, GateDecision]]  # by model version, then by alias
SampleCache = dict[str, BatchSample | None]  # by the incumbent's version


@retried_task
def run_promotion_gate(
    session: FlowSession,
    models: list[RegisteredCandidate],
    incumbent_predictions: dict[str, Predictions],
    winner_alias: str = CHAMPION,
) -> GateDecisions:
    """Challenge `winner_alias` with the best of `models`, which is the first.

    If that alias is `champion`, each model also challenges its network's alias.
    An incumbent that is missing from `incumbent_predictions` is evaluated here.
    """
    if reason := _find_ineligibility_reason(session):
        decision = GateDecision(OUTCOME_INCOMPARABLE, reason)
        return {model.version: {CHAMPION: decision} for model in models}

    challengers = {winner_alias: models[0]}
    if winner_alias == CHAMPION:
        challengers |= {get_best_alias(model.run.spec.config.network): model for model in models}
    prediction_cache = dict(incumbent_predictions)
    sample_cache: SampleCache = {}
    decisions: GateDecisions = {model.version: {} for model in models}
    for alias, model in list(challengers.items()):
        if earlier_decision := _find_earlier_decision(session, alias, model):
            decisions[model.version][alias] = earlier_decision
            del challengers[alias]
    with acquire_promotion_lock(session.workspace, session.registry):
        for alias, model in challengers.items():
            decision = challenge_alias(session, alias, model, prediction_cache, sample_cache)
            decisions[model.version][alias] = decision
    # Last, so that a retry of this task does not emit it twice.
    if CHAMPION in challengers:
        _emit_gate_event(session, models[0].version, decisions[models[0].version][CHAMPION])
    return decisions


def challenge_alias(
    session: FlowSession,
    alias: str,
    challenger: RegisteredCandidate,
    prediction_cache: dict[str, Predictions],
    sample_cache: SampleCache,
) -> GateDecision:
    """Compare `challenger` with the version that has `alias`, and move the alias if it wins.

    The caller holds the promotion lock. `prediction_cache` has gate predictions by version, and
    receives those that are computed here. So does `sample_cache`, for the new batches' samples.
    """
    assert challenger.gate_predictions is not None
    registry = session.registry
    while True:
        aliased_version = registry.get_aliases().get(alias, "")
        is_already_promoted = aliased_version == challenger.version  # it won before an interruption
        incumbent = aliased_version
        if is_already_promoted:
            tags = registry.get_version(challenger.version).tags
            incumbent = tags.get(_get_incumbent_tag(alias), "")
        if incumbent and incumbent not in prediction_cache:
            prediction_cache |= predict_gate_with_versions(session, [incumbent])
        decision = _compare_with_incumbent(
            session,
            challenger.gate_predictions,
            incumbent,
            prediction_cache.get(incumbent),
            sample_cache,
        )
        # Someone may have moved the alias in MLflow's UI during the evaluation.
        if registry.get_aliases().get(alias, "") == aliased_version:
            _apply_decision(session, alias, challenger, incumbent, decision, is_already_promoted)
            return decision


def _find_ineligibility_reason(session: FlowSession) -> str:
    """Return why the flow's models cannot challenge any alias; empty if they can."""
    # An overlay is an alternative split, whose training set may contain gate or test images.
    if session.manifest.overlay_name:
        return "a model trained under an overlay is never promoted"
    # An earlier gate split lacks the newer images, on which the incumbent may be better.
    is_repetition = REPEATED_FROM_TAG in session.run_logger.tags
    if is_repetition and session.manifest.id != session.dataset_store.load_manifest().id:
        return "a model trained on an earlier dataset version is not gated"
    return ""


def _find_earlier_decision(
    session: FlowSession, alias: str, model: RegisteredCandidate
) -> GateDecision | None:
    """Return the decision on `model` from before an extension, which must not undo a rollback."""
    earlier_runs = session.state_store.metadata.get("earlier_runs")
    if not earlier_runs or model.run.spec.file_stem not in earlier_runs:
        return None
    tags = session.registry.get_version(model.version).tags
    tag = get_verdict_tag(alias)
    if tag not in tags:
        return None
    return GateDecision(tags[f"{tag}_outcome"], f"gated before the extension, as {tags[tag]}")


def _get_incumbent_tag(alias: str) -> str:
    return f"{get_verdict_tag(alias)}_holder"


def _compare_with_incumbent(
    session: FlowSession,
    challenger_predictions: Predictions,
    incumbent: str,
    incumbent_predictions: Predictions | None,
    sample_cache: SampleCache,
) -> GateDecision:
    gate_records = session.manifest.get_split("gate")
    if not incumbent:
        return evaluate_first_model(gate_records, challenger_predictions)
    if incumbent_predictions is None:
        return GateDecision(
            OUTCOME_INCOMPARABLE,
            f"version {incumbent} was trained on another dataset, so the two cannot be compared; "
            "give this workspace another name in params.yaml, or run `plantlab promote`",
        )
    incumbent_version = session.registry.get_version(incumbent)
    if "distilled_from" in incumbent_version.tags:
        # Images that it trained on without labels may since have been labeled, and held out.
        seen_hashes = load_unlabeled_hashes(session.tracker.client, str(incumbent_version.run_id))
        is_unseen = np.array([record.sha256 not in seen_hashes for record in gate_records])
        if is_unseen.any():
            gate_records = list(compress(gate_records, is_unseen))
            challenger_predictions = challenger_predictions.select_rows(is_unseen)
            incumbent_predictions = incumbent_predictions.select_rows(is_unseen)
    incumbent_dataset_version = incumbent_version.tags["dataset_version"]
    incumbent_manifest = session.dataset_store.load_manifest(incumbent_dataset_version)
    batches = session.dataset_store.list_added_hashes(incumbent_dataset_version)
    accepted_batches = IngestionState.load(session.workspace).accepted_versions
    if incumbent not in sample_cache:
        audited = {batch: batches[batch] for batch in batches if batch not in accepted_batches}
        sample_cache[incumbent] = _predict_batch_sample(session, incumbent, audited)
    # `batches` also lists images that were removed again, or that are all held out.
    train_size = session.manifest.count_by_split()["train"]
    has_more_data = train_size > incumbent_manifest.count_by_split()["train"]
    decision = evaluate_challenger(
        gate_records,
        challenger_predictions,
        incumbent_predictions,
        session.settings.gate,
        batches,
        accepted_batches,
        batch_sample=sample_cache[incumbent],
        require_significance=not has_more_data,
        changes_reject_examples=session.manifest.reject_hashes != incumbent_manifest.reject_hashes,
    )
    # A suspect batch is one addition to the dataset whose labels look wrong.
    if not decision.suspect_batch:
        return decision
    command = f"plantlab data remove --batch {decision.suspect_batch}"
    return replace(
        decision, reason=f"{decision.reason}; if they are wrong, `{command}` takes it out"
    )


def _predict_batch_sample(
    session: FlowSession, version: str, batches: dict[str, set[str]]
) -> BatchSample | None:
    """Predict a sample of `batches` with the registered `version`; None if it would be empty."""
    records = select_batch_sample(session.manifest.records, batches)
    if not records:
        return None
    model_key = stage_registered_model(session, version)
    evaluator = partial(predict_selection, records)
    results = session.executor.evaluate_models(evaluator, {model_key: session.manifest.id})
    return BatchSample(records, results[model_key].rename_classes(session.manifest.class_renames))


def _apply_decision(
    session: FlowSession,
    alias: str,
    challenger: RegisteredCandidate,
    incumbent: str,
    decision: GateDecision,
    is_already_promoted: bool,
) -> None:
    """Record `decision`, and move the alias if it says so."""
    registry = session.registry
    version = challenger.version
    tag = get_verdict_tag(alias)
    record = _serialize_decision(session, alias, version, incumbent, decision)
    session.tracker.client.log_dict(challenger.run.mlflow_run_id, record, f"gate/{tag}.json")
    accuracy_deltas = decision.serialize_accuracy_deltas()
    registry.set_version_tags(
        version,
        {
            f"{tag}_outcome": decision.outcome,
            _get_incumbent_tag(alias): incumbent,
            f"{tag}_numbers": json.dumps(accuracy_deltas)[:MAX_TAG_LENGTH],
        },
    )
    if is_already_promoted:
        complete_interrupted_move(registry, alias, version, incumbent, decision.reason)
    elif decision.should_promote:
        move_alias(registry, alias, version, TRIGGER_GATE, decision.reason)
    # Last, since this tag tells the next poll that the dataset version needs no other challenger.
    registry.set_version_tags(version, {tag: decision.reason[:MAX_TAG_LENGTH]})
    logger.info(
        "Version %s %s %s%s: %s.",
        version,
        "is now" if decision.should_promote else "does not become",
        alias,
        f", against version {incumbent}" if incumbent else "",
        decision.reason,
    )


def _emit_gate_event(session: FlowSession, version: str, decision: GateDecision) -> None:
    incumbent = session.registry.get_version(version).tags.get(_get_incumbent_tag(CHAMPION), "")
    payload = _serialize_decision(session, CHAMPION, version, incumbent, decision)
    payload["changes"] = decision.serialize_accuracy_deltas()
    emit_event(f"gate.{decision.outcome}", session.registry.name, payload)


def _serialize_decision(
    session: FlowSession, alias: str, version: str, incumbent: str, decision: GateDecision
) -> dict[str, Any]:
    return decision.to_dict() | {
        "alias": alias,
        "version": version,
        "holder": incumbent,
        "promoted": decision.should_promote,
        "dataset_version": session.manifest.id,
    }
