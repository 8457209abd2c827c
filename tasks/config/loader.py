"""Convert `params.yaml` and command-line options to validated `Settings`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.config import DataConfig
from plantmodels.evaluation.config import GateConfig
from plantmodels.networks.custom.config import CODE_HASH_KEY
from plantmodels.networks.custom.names import allow_in_workspace
from plantmodels.networks.registry import (
    NETWORKS,
    TORCHVISION_NETWORKS,
    get_config_class,
    is_custom_network,
)
from tasks.config.merge import ALL_NETWORKS_KEY, merge_config_layers
from tasks.config.parsing import ConfigTree, build_config, get_field_names, validate_keys
from tasks.config.schema import RegistryConfig, RetrainConfig, Settings, SweepConfig
from tasks.config.search_space import Domain, Range, SearchSpace, get_boundary_values

UNSEARCHABLE_KEYS = ("seed", "epochs", "passes", "min_steps")
PREPROCESSING_KEYS = ("image_size", "crop", "normalize", "framing")  # a warm start keeps these
DISABLED_SCHEDULE_VALUES = ("none", "off", "false", "")


def load_settings(
    params_path: Path,
    preset: str | None = None,
    overrides: Iterable[str] = (),
    budget: str | None = None,
    network: str | None = None,
    trusts_overrides: bool = True,
) -> Settings:
    """Load `params_path`, apply `preset` and the `--set` `overrides`, and validate the result.

    If given, `budget` replaces `sweep.budget`, and `network` replaces `sweep.networks`.
    A custom network that `network` names becomes allowed, as do those in `merge_config_layers`.
    """
    tree = merge_config_layers(params_path, preset, overrides, trusts_overrides)
    if network:
        allow_in_workspace(network)
    return build_settings(tree, budget, network)


def load_settings_without_code(
    params_path: Path, preset: str | None = None, overrides: Iterable[str] = ()
) -> Settings:
    """Load the settings for a command that builds no network from them, and import no factory.

    `run_configs` and `search_spaces` lack the custom networks.
    """
    tree = merge_config_layers(params_path, preset, overrides)
    return build_settings(tree, skips_custom_networks=True)


def allow_configured_networks(params_path: Path) -> None:
    """Let stored models use the custom networks that the workspace names, or has trained."""
    merge_config_layers(params_path, None, ())


def load_workspace_name(params_path: Path) -> str:
    """Return the name of the workspace's MLflow experiment and registered model."""
    return _parse_workspace_name(merge_config_layers(params_path, None, ()))


def load_registry_config(params_path: Path) -> RegistryConfig:
    """Return the workspace's `registry` section. Unlike `load_settings`, it imports no torch."""
    return _build_registry_config(merge_config_layers(params_path, None, ()))


def build_settings(
    tree: ConfigTree,
    budget: str | None = None,
    network: str | None = None,
    skips_custom_networks: bool = False,
) -> Settings:
    """Validate a merged `tree`. `budget` and `network` are as in `load_settings`."""
    sweep_config = _build_sweep_config(tree["sweep"], budget, network)
    build_config(TrainingConfig, tree["train"], "train")  # reports errors under their own section
    configured_networks = {str(name) for name in (*tree["networks"], *tree["search"])}
    configured_networks.discard(ALL_NETWORKS_KEY)
    _validate_pretrained_tags(tree, configured_networks, sweep_config.networks)

    run_configs = {}
    search_spaces = {}
    shared_domains = tree["search"].get(ALL_NETWORKS_KEY) or {}
    for name in sweep_config.networks:
        if skips_custom_networks and is_custom_network(name):
            continue
        base_values = tree["train"] | (tree["networks"].get(name) or {})
        domains = shared_domains | (tree["search"].get(name) or {})
        run_configs[name] = build_run_config(name, base_values, f"networks.{name}")
        search_spaces[name] = _build_search_space(name, base_values, domains)
        run_configs[name].training.validate_world_size(int(sweep_config.gpus_per_trial or 0))
    return Settings(
        name=_parse_workspace_name(tree),
        preset=tree["preset"],
        data=_build_data_config(tree["data"]),
        sweep=sweep_config,
        gate=build_config(GateConfig, tree["gate"], "gate"),
        retrain=_build_retrain_config(tree["retrain"]),
        registry=_build_registry_config(tree),
        run_configs=run_configs,
        search_spaces=search_spaces,
        baseline_names=sorted(configured_networks - {*NETWORKS, *TORCHVISION_NETWORKS}),
    )


def build_run_config(
    network: str, values: ConfigTree, key_path: str, code_hash: str | None = None
) -> RunConfig:
    """Create a `RunConfig` from flat `values`, which mix network keys and training keys.

    `code_hash` selects a version of a custom network's code, instead of the current one.
    """
    config_class = get_config_class(network, code_hash)
    if is_custom_network(network):
        setting_values = {key: value for key, value in values.items() if key != "network"}
        known_keys = get_field_names(config_class, TrainingConfig)
        validate_keys(setting_values, known_keys, "", key_path)
    network_config: Any = build_config(config_class, values, key_path)
    return RunConfig(network, network_config, build_config(TrainingConfig, values, key_path))


def restore_run_config(
    model_description: ConfigTree,
    run_parameters: dict[str, str],
    source_name: str,
    overrides: ConfigTree | None = None,
) -> RunConfig:
    """Return a finished run's config, from its model's `model.json` and its MLflow parameters."""
    network = model_description["network"]
    network_settings = dict(model_description["settings"])
    code_hash = network_settings.pop(CODE_HASH_KEY, None)
    known_keys = get_field_names(TrainingConfig, get_config_class(network, code_hash))
    values = {
        key: value for key, value in run_parameters.items() if key in known_keys and value != "None"
    }
    values |= network_settings | (overrides or {})
    return build_run_config(network, values, source_name, code_hash)


def create_warm_start_config(
    model_description: ConfigTree, run_parameters: dict[str, str], overrides: ConfigTree
) -> RunConfig:
    """Return the configuration for fine-tuning the champion.

    Args:
        model_description: The contents of the champion's `model.json`.
        run_parameters: The MLflow parameters of the run that trained it without a warm start.
        overrides: The `retrain.train` section.
    """
    champion_config = restore_run_config(model_description, run_parameters, "the champion's run")
    if champion_config.training.min_steps:
        # Its `passes` was raised to suit the size of the dataset at that time.
        champion_config = champion_config.apply_overrides(passes=1.0)
    champion_values = champion_config.to_flat_dict()
    code_hash = champion_values.pop(CODE_HASH_KEY, None)
    values = champion_values | {"start_size": 1} | overrides
    config = build_run_config(champion_config.network, values, "retrain.train", code_hash)
    for key in PREPROCESSING_KEYS:
        requested_value = getattr(config.training, key)
        if requested_value != champion_values[key]:
            raise PlantlabError(
                f"A warm start keeps the champion's {key} ({champion_values[key]}); "
                f"to change it to {requested_value}, set retrain.mode to sweep."
            )
    return config


def _parse_workspace_name(tree: ConfigTree) -> str:
    name = str(tree.get("name") or "plantlab")
    if not re.fullmatch(r"[\w-]+", name):
        raise PlantlabError(f"name may hold only letters, digits, '-' and '_', not '{name}'.")
    return name


def _validate_pretrained_tags(
    tree: ConfigTree, configured_networks: set[str], selected_networks: tuple[str, ...]
) -> None:
    """Reject settings under `resnet50` that were probably meant for `resnet50.tv_in1k`."""
    for unused_name in configured_networks.difference(selected_networks):
        for selected_name in selected_networks:
            is_same_architecture = selected_name.split(".")[0] == unused_name.split(".")[0]
            is_timm_name = ":" not in unused_name + selected_name
            if is_same_architecture and is_timm_name and selected_name not in tree["networks"]:
                raise PlantlabError(
                    f"The settings under '{unused_name}' would not reach '{selected_name}'; "
                    "give both the same name."
                )


def _build_sweep_config(
    section: ConfigTree, budget: str | None, network: str | None
) -> SweepConfig:
    values = dict(section)
    budget = budget or values.get("budget")
    if budget is not None:
        values["budget"] = str(budget)
    if isinstance(values.get("networks"), str):
        values["networks"] = [name.strip() for name in values["networks"].split(",")]
    config = build_config(SweepConfig, values, "sweep")
    return replace(config, networks=(network,)) if network else config


def _build_data_config(section: ConfigTree) -> DataConfig:
    # YAML parses a numeric class name as a number.
    aliases = section.get("aliases") or {}
    if isinstance(aliases, dict):
        aliases = {
            str(alias): "" if class_name is None else str(class_name)
            for alias, class_name in aliases.items()
        }
    normalized_values = {
        "aliases": aliases,
        "classes": _parse_class_names(section, "classes", example="[healthy, rust]") or [],
        "healthy": _parse_class_names(section, "healthy", example="[healthy]"),
        "overlay": section.get("overlay") or "none",
    }
    return build_config(DataConfig, section | normalized_values, "data")


def _parse_class_names(section: ConfigTree, key: str, example: str) -> list[str] | None:
    class_names = section.get(key)
    if class_names is None:
        return None
    if not isinstance(class_names, list) or any(
        isinstance(name, list | dict | None) for name in class_names
    ):
        raise PlantlabError(
            f"data.{key} is {class_names!r}, but it must be a list of names, such as {example}."
        )
    return [str(name).strip() for name in class_names]


def _build_registry_config(tree: ConfigTree) -> RegistryConfig:
    return build_config(RegistryConfig, tree["registry"], "registry")


def _build_retrain_config(section: ConfigTree) -> RetrainConfig:
    values = section | {"train": section.get("train") or {}}
    if str(values.get("schedule")).strip().lower() in DISABLED_SCHEDULE_VALUES:
        values["schedule"] = None
    if isinstance(values.get("settle"), int | float):
        values["settle"] = f"{values['settle']}s"
    build_config(TrainingConfig, values["train"], "retrain.train")
    return build_config(RetrainConfig, values, "retrain")


def _build_search_space(network: str, base_values: ConfigTree, domains: ConfigTree) -> SearchSpace:
    return {
        key: _build_domain(network, base_values, key, raw_domain)
        for key, raw_domain in domains.items()
        if raw_domain is not None
    }


def _build_domain(network: str, base_values: ConfigTree, key: str, raw_domain: Any) -> Domain:
    """Validate the choices or the range of `key`, and coerce them to its type."""
    key_path = f"search.{network}.{key}"
    if key in UNSEARCHABLE_KEYS:
        raise PlantlabError(f"{key_path} cannot be searched: the sweep sets it for each run.")
    if not raw_domain or not isinstance(raw_domain, dict | list):
        raise PlantlabError(
            f"{key_path} must be a list of choices, or a range with low and high, "
            f"not {raw_domain!r}."
        )
    domain: Domain = tuple(raw_domain)
    if isinstance(raw_domain, dict):
        domain = build_config(Range, raw_domain, key_path)
    typed_values = [
        build_run_config(network, base_values | {key: value}, key_path).to_flat_dict()[key]
        for value in get_boundary_values(domain)
    ]
    if isinstance(domain, Range):
        return replace(domain, low=typed_values[0], high=typed_values[1])
    return tuple(dict.fromkeys(typed_values))
