"""Repeat the training of a registered version, from its settings and its dataset version."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from plantmodels.common.errors import PlantlabError
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import PREPROCESSING_KEYS, restore_run_config
from tasks.config.merge import parse_run_overrides
from tasks.config.parsing import parse_yaml
from tasks.config.schema import Settings
from tasks.pipeline.decorators import retried_task
from tasks.pipeline.preflight import validate_networks
from tasks.registry.model_registry import ModelRegistry
from tasks.tracking.run_logger import CUT_BY_DEADLINE_TAG
from tasks.tracking.tracker import create_mlflow_client

logger = logging.getLogger(__name__)

REPEATED_FROM_TAG = "repeated_from"
LINEAGE_TAGS = ("warm_from", "recipe_run")


class Repetition(NamedTuple):
    """The inputs of a run that repeats a registered version."""

    settings: Settings
    dataset_version: str
    tags: dict[str, str]  # with `warm_from`, if the version was warm-started


@retried_task
def configure_repetition(
    workspace: Workspace, settings: Settings, reference: str, overrides: Sequence[str]
) -> Repetition:
    """Return the inputs of the version that `reference` names, with `overrides` applied."""
    registry = ModelRegistry(create_mlflow_client(workspace), settings.name)
    version = registry.resolve_version(reference)
    model_version = registry.get_version(version)
    tags = model_version.tags
    if "distilled_from" in tags:
        raise PlantlabError(
            f"Version {version} was distilled, and the review queue that it read is not versioned; "
            f"run `plantlab distill --model {tags['network']} --teacher {tags['distilled_from']}`."
        )
    dataset_store = DatasetStore(workspace.dataset_directory)
    dataset_version = tags.get("dataset_version", "")
    if not dataset_store.has_version(dataset_version.partition("+")[0]):
        raise PlantlabError(
            f"Version {version} was trained on dataset version '{dataset_version}', which this "
            "workspace does not have; run this in the workspace that trained it."
        )

    run = registry.client.get_run(str(model_version.run_id))
    metadata = registry.read_model_metadata(version)
    run_overrides = parse_run_overrides(overrides, metadata["network"])
    config = restore_run_config(metadata, run.data.params, f"version {version}", run_overrides)
    train_count = dataset_store.load_manifest(dataset_version).count_by_split()["train"]
    if config.training.enforce_min_steps(train_count) != config.training:
        config = config.apply_overrides(min_steps=0)  # a sweep's budget had shortened the run
    settings = replace(
        settings,
        preset=tags.get("preset", settings.preset),
        run_configs={config.network: config},
        search_spaces={config.network: {}},
    )
    if "warm_from" in tags:
        fixed_keys = run_overrides.keys() & {*vars(config.model), *PREPROCESSING_KEYS}
        if fixed_keys:
            raise PlantlabError(
                f"Version {version} was warm-started from version {tags['warm_from']}, whose "
                f"{min(fixed_keys)} it must keep; leave out that --set, or --from."
            )
        settings_text = registry.read_artifact(run.data.tags["mlflow.parentRunId"], "settings.yaml")
        keep = parse_yaml(settings_text, "settings.yaml")["retrain"]["keep"]
        settings = replace(settings, retrain=replace(settings.retrain, keep=keep))

    validate_networks(settings)
    logger.info("Repeating version %s, on dataset version %s.", version, dataset_version)
    if CUT_BY_DEADLINE_TAG in run.data.tags:
        logger.warning("Version %s skipped steps to keep its budget; this run takes all.", version)
    lineage = {name: tags[name] for name in LINEAGE_TAGS if name in tags}
    return Repetition(settings, dataset_version, lineage | {REPEATED_FROM_TAG: version})
