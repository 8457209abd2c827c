"""Prepare a challenger that continues training from the champion's weights."""

import logging
from dataclasses import dataclass, replace

from plantmodels.common.errors import PlantlabError
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import create_warm_start_config
from tasks.config.schema import Settings
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.evaluation import stage_registered_model
from tasks.pipeline.session import FlowSession
from tasks.registry.model_registry import ModelRegistry
from tasks.runs.spec import WarmStart
from tasks.tracking.tracker import create_mlflow_client

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChallengerConfig:
    """The settings of a warm-started run, and the tags that record its lineage."""

    settings: Settings
    tags: dict[str, str]


@retried_task
def configure_challenger(
    workspace: Workspace, settings: Settings, champion_version: str, dataset_version: str
) -> ChallengerConfig:
    """Derive the challenger's network and a shortened training config from the champion's."""
    registry = ModelRegistry(create_mlflow_client(workspace), settings.name)
    dataset_store = DatasetStore(workspace.dataset_directory)
    champion = registry.get_version(champion_version)
    if not dataset_store.has_version(champion.tags.get("dataset_version", "")):
        raise PlantlabError(
            f"The champion, version {champion_version}, was trained on another dataset and may "
            "have seen these held-out photos; give this workspace another name in params.yaml."
        )
    if seen_count := dataset_store.count_trained_hold_outs(champion.tags["dataset_version"]):
        raise PlantlabError(
            f"The champion, version {champion_version}, was trained on {seen_count} photos that "
            "are now held out in test, so it cannot be fine-tuned; run `plantlab train`, and "
            "`plantlab promote` its version if the gate does not."
        )
    manifest = dataset_store.load_manifest(dataset_version)
    manifest.validate_trainable()

    # Each challenger shortens the config of the first run in its lineage, not of its predecessor.
    original_run_id = champion.tags.get("recipe_run", str(champion.run_id))
    original_params = registry.client.get_run(original_run_id).data.params
    model_metadata = registry.read_model_metadata(champion_version)
    retrain = settings.retrain
    config = create_warm_start_config(model_metadata, original_params, retrain.train)
    training = config.training.enforce_min_steps(manifest.count_by_split()["train"])
    if not {"epochs", "passes"} & retrain.train.keys():
        training = training.scale_duration(retrain.share, min_epochs=1)
    config = replace(config, training=replace(training, min_steps=0))
    logger.info(
        "Warm-starting from version %s: %d epochs, each of %g passes over the training photos.",
        champion_version,
        training.epochs,
        training.passes,
    )
    return ChallengerConfig(
        replace(settings, run_configs={config.network: config}, search_spaces={config.network: {}}),
        tags={"warm_from": champion_version, "recipe_run": original_run_id},
    )


@retried_task
def prepare_warm_start(session: FlowSession, champion_version: str) -> WarmStart:
    """Copy the champion to where workers can read it."""
    return WarmStart(
        model_version=champion_version,
        model_key=stage_registered_model(session, champion_version),
        dataset_version=session.registry.get_version(champion_version).tags["dataset_version"],
        interpolation_weight=session.settings.retrain.keep,
    )
