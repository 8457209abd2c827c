"""Checks of the data source and the networks, made before anything is started or stored."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from plantmodels.common.errors import PlantlabError
from plantmodels.data.sources import create_directory_source
from plantmodels.data.store import DatasetStore
from plantmodels.networks.registry import get_config_class, is_custom_network
from tasks.common.workspace import Workspace
from tasks.config.schema import Settings
from tasks.config.search_space import get_boundary_values
from tasks.datasets.additions import AddRequest
from tasks.datasets.locations import check_source_exists, is_s3_url, resolve_location
from tasks.datasets.transactions import open_store

if TYPE_CHECKING:
    from tasks.registry.model_registry import ModelRegistry


def resolve_data_source(
    workspace: Workspace, settings: Settings, data: str | None
) -> AddRequest | None:
    """Return what to add before training: `data`, or `data.source` if the dataset is empty."""
    if data:
        location = resolve_location(data, workspace.root)
        return AddRequest.for_source(workspace, settings.data, location)
    if open_store(workspace).load_manifest().all_records:
        return None
    request = AddRequest.for_source(workspace, settings.data)
    if not request.source:
        raise PlantlabError("There are no photos yet; pass --data FOLDER, or set data.source.")
    if not is_s3_url(request.source) and not Path(request.source).exists():
        raise PlantlabError(
            "There are no photos yet; pass --data FOLDER, "
            f"or put class folders in {request.source}."
        )
    return request


def check_source(workspace: Workspace, settings: Settings, data: str | None) -> None:
    """Reject a missing source, or a directory whose labels cannot be trained on.

    Archives and S3 prefixes are not listed here, since that may be slow.
    """
    request = resolve_data_source(workspace, settings, data)
    if request is None:
        return
    check_source_exists(request.source)
    if Path(request.source).is_dir():
        source = create_directory_source(Path(request.source))
        manifest = open_store(workspace).load_manifest()
        request.collect_annotations(source, manifest, settings.data, require_trainable=True)


def validate_networks(settings: Settings) -> None:
    """Check each network at each boundary of its search space."""
    from plantmodels.networks.check import validate_network  # imports torch
    from plantmodels.networks.timm_classifier import validate_timm_name

    logging.getLogger("timm").setLevel(logging.ERROR)
    for name in settings.baseline_names:
        if is_custom_network(name):
            get_config_class(name)
        else:
            validate_timm_name(name)
    for network, config in settings.run_configs.items():
        search_space = settings.search_spaces[network]
        first_trial_values = settings.get_first_trial_hyperparameters(network)
        start_size = min(config.training.start_size, settings.sweep.trial_start_size)
        variants = [
            config,
            config.apply_overrides(**{"start_size": start_size} | first_trial_values),
        ]
        for name, dimension in search_space.items():
            if name in vars(config.model) or name in ("image_size", "start_size"):
                values = get_boundary_values(dimension)
                variants += [config.apply_overrides(**{name: value}) for value in values]
        for variant in variants:
            validate_network(variant)


def validate_incumbents(
    workspace: Workspace, settings: Settings, registry: "ModelRegistry"
) -> None:
    """Load each custom network that the gate will need, so that none fails after training."""
    from tasks.registry.model_registry import CHAMPION, get_best_alias  # imports MLflow

    contested_aliases = {CHAMPION, *map(get_best_alias, settings.run_configs)}
    aliases = registry.get_aliases()
    dataset_store = DatasetStore(workspace.dataset_directory)
    for version in {aliases[alias] for alias in contested_aliases & aliases.keys()}:
        tags = registry.get_version(version).tags
        is_custom = is_custom_network(tags.get("network", ""))
        # The gate does not load a model of another dataset.
        if is_custom and dataset_store.has_version(tags.get("dataset_version")):
            try:
                registry.load_model(version, "cpu")
            except PlantlabError as error:
                raise PlantlabError(f"The gate must load version {version}. {error}") from None
