"""Calibrate models, and predict the gate and test splits with them.

The gate split is held out for deciding promotion. The test split is only reported.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from plantmodels.common.errors import format_suggestion
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.healthy_classes import find_healthy_classes, match_class
from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.evaluators import predict_split
from plantmodels.evaluation.post_training import prepare_for_inference
from plantmodels.inference.predictions import Predictions
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.session import FlowSession
from tasks.registry.model_registry import CHAMPION, get_best_alias
from tasks.runs.ranking import Finalist
from tasks.runs.result import RunResult

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    """One network's best run, whose stored model is calibrated."""

    run: RunResult
    gate_predictions: Predictions | None  # None under an overlay: an alternative, leaky split


@pipeline_task
def calibrate_best_models(session: FlowSession, finalists: list[Finalist]) -> list[Candidate]:
    """Calibrate the best run of each network, and predict the gate split. The winner is first."""
    best_runs: dict[str, RunResult] = {}
    for finalist in finalists:
        best_runs.setdefault(finalist.network, finalist.best_run)
    specs = [run.spec for run in best_runs.values()]
    healthy_classes = resolve_healthy_classes(session.settings.data, session.manifest)
    session.executor.calibrate_models(specs, partial(prepare_for_inference, healthy_classes))
    predictions = {}
    if not session.manifest.overlay_name:
        predictions = _predict_split(session, "gate", [spec.model_key for spec in specs])
    return [Candidate(run, predictions.get(run.spec.model_key)) for run in best_runs.values()]


@pipeline_task
def evaluate_incumbents(session: FlowSession) -> dict[str, Predictions]:
    """Predict the gate split with each version that this flow may challenge, by version.

    A sweep does this before it plans, since they may be far slower than its own networks.
    """
    if session.manifest.overlay_name:
        return {}
    contested_aliases = {CHAMPION, *map(get_best_alias, session.settings.run_configs)}
    aliases = session.registry.get_aliases()
    versions = {version for alias, version in aliases.items() if alias in contested_aliases}
    return predict_gate_with_versions(session, versions)


@pipeline_task
def predict_test_split(session: FlowSession, finalists: list[Finalist]) -> dict[str, Predictions]:
    """Predict the test split with every run of `finalists`, by MLflow run id."""
    runs = [run for finalist in finalists for run in finalist.runs]
    predictions = _predict_split(session, "test", [run.spec.model_key for run in runs])
    return {run.mlflow_run_id: predictions[run.spec.model_key] for run in runs}


def predict_gate_with_versions(
    session: FlowSession, versions: Iterable[str]
) -> dict[str, Predictions]:
    """Predict the gate split with registered `versions`.

    A version that was trained on another dataset is left out, since it may have seen these images.
    """
    model_keys = {}
    for version in versions:
        dataset_version = session.registry.get_version(version).tags.get("dataset_version")
        if session.dataset_store.has_version(dataset_version):
            model_keys[version] = stage_registered_model(session, version)
    predictions = _predict_split(session, "gate", list(model_keys.values()))
    renames = session.manifest.class_renames
    return {
        version: predictions[key].rename_classes(renames) for version, key in model_keys.items()
    }


def resolve_healthy_classes(config: DataConfig, manifest: Manifest) -> list[str]:
    """Return the healthy classes of `manifest`, and log a `data.healthy` that names no class."""
    classes = manifest.classes
    aliases = manifest.class_renames | config.aliases
    for name in config.healthy or ():
        if match_class(name, classes, aliases) is None:
            logger.warning(
                "data.healthy lists '%s', which is not a class of the dataset; %s",
                name,
                format_suggestion(name, classes),
            )
    healthy_classes = find_healthy_classes(classes, config.healthy, aliases)
    if config.healthy is None and not healthy_classes:
        logger.info("No class name says healthy; if a class is, list it under data.healthy.")
    return healthy_classes


def stage_registered_model(session: FlowSession, version: str) -> str:
    """Copy a registered version to the artifact store, for workers, and return its key."""
    key = f"{session.state_store.flow_key}/registered/{version}"
    with session.artifact_store.open_local_path(key) as directory:
        session.registry.download_model(version, directory)
        session.artifact_store.upload(key, directory)
    return key


def _predict_split(
    session: FlowSession, split: str, model_keys: list[str]
) -> dict[str, Predictions]:
    dataset_versions = dict.fromkeys(model_keys, session.manifest.id)
    return session.executor.evaluate_models(partial(predict_split, split), dataset_versions)
