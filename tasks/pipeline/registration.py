"""Register calibrated models, and verify that they load."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from plantmodels.data.decoding.decoder import replace_if_unreadable
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.predictions import Predictions
from tasks.pipeline.decorators import pipeline_task, retried_task
from tasks.pipeline.evaluation import Candidate
from tasks.pipeline.session import FlowSession
from tasks.registry.load_check import LoadCheckProcess, verify_model_loading
from tasks.registry.packaging import register_model
from tasks.runs.result import RunResult
from tasks.tracking.evaluation import log_evaluation
from tasks.tracking.metrics import format_score_tags

LOAD_CHECK_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class RegisteredCandidate:
    """A `Candidate` with its version in the registry."""

    version: str
    run: RunResult
    gate_predictions: Predictions | None


def start_load_check(session: FlowSession) -> AbstractContextManager[LoadCheckProcess | None]:
    """Start the process for `verify_registered_models`, so that its imports overlap training."""
    return nullcontext() if session.manifest.overlay_name else LoadCheckProcess()


@retried_task
def register_models(session: FlowSession, candidates: list[Candidate]) -> list[RegisteredCandidate]:
    """Register one version for each of `candidates`, in order. Idempotent by MLflow run id."""
    return [_register_candidate(session, candidate) for candidate in candidates]


@pipeline_task
def verify_registered_models(
    session: FlowSession, models: list[RegisteredCandidate], process: LoadCheckProcess | None
) -> None:
    """Raise unless each promotable model loads in another process and predicts the same labels."""
    samples_by_version = {
        model.version: _select_confident_samples(session, model.gate_predictions)
        for model in models
        if model.gate_predictions is not None
    }
    if samples_by_version:
        verify_model_loading(session.registry, samples_by_version, process)


def _register_candidate(session: FlowSession, candidate: Candidate) -> RegisteredCandidate:
    run = candidate.run
    tags = session.run_logger.tags | {
        "network": run.spec.config.network,
        "run": run.mlflow_run_id,
        "seed": str(run.spec.config.training.seed),
    }
    if candidate.gate_predictions is not None:
        gate_records = session.manifest.get_split("gate")
        gate_result = EvaluationResult.from_predictions(gate_records, candidate.gate_predictions)
        log_evaluation(session.tracker, run.mlflow_run_id, "gate", gate_result)
        tags |= format_score_tags("gate", gate_result)
    with session.artifact_store.open_local_path(run.spec.model_key) as local_path:
        model_directory = session.artifact_store.download(run.spec.model_key, local_path)
        version = register_model(session.registry, model_directory, run.mlflow_run_id, tags)
    return RegisteredCandidate(version, run, candidate.gate_predictions)


def _select_confident_samples(
    session: FlowSession, predictions: Predictions
) -> list[tuple[bytes, str]]:
    """Return gate images with predicted labels that rounding on another device cannot change."""
    records = session.manifest.get_split("gate")
    labels = predictions.labels
    indices = (-predictions.probabilities.max(axis=1)).argsort()[:LOAD_CHECK_SAMPLE_COUNT]
    return [
        (replace_if_unreadable(session.dataset_store.read_image(records[index])), labels[index])
        for index in indices
    ]
