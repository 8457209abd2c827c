"""Merge `params.yaml`, a preset and `--set` overrides into one tree. Later layers take priority."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.common.files import validate_format_version
from plantmodels.config import TrainingConfig
from plantmodels.data.config import DataConfig, SplitConfig
from plantmodels.evaluation.config import GateConfig
from plantmodels.networks.registry import NETWORKS, get_config_class, is_custom_network
from tasks.config.custom_networks import allow_layer_networks, allow_workspace_networks
from tasks.config.parsing import (
    ConfigTree,
    get_field_names,
    parse_mapping,
    parse_yaml,
    validate_keys,
)
from tasks.config.schema import RegistryConfig, RetrainConfig, SweepConfig
from tasks.config.search_space import Range

FORMAT_VERSION = 1
SECTION_CLASSES = {
    "data": DataConfig,
    "sweep": SweepConfig,
    "gate": GateConfig,
    "retrain": RetrainConfig,
    "registry": RegistryConfig,
    "train": TrainingConfig,
}
PER_NETWORK_SECTIONS = ("networks", "search")
SECTION_NAMES = (*SECTION_CLASSES, *PER_NETWORK_SECTIONS)
TOP_LEVEL_KEYS = ("format", "name", "preset", "presets", "studies", *SECTION_NAMES)
ALL_NETWORKS_KEY = "all"


def merge_config_layers(
    params_path: Path, preset: str | None, overrides: Iterable[str], trusts_overrides: bool = True
) -> ConfigTree:
    """Return the merged tree, after validating the keys of every layer and every preset.

    The custom networks that the layers name become allowed, and none is imported.

    Args:
        preset: A preset's name. None selects the one that `params.yaml` names.
        overrides: `KEY=VALUE` strings, as `--set` takes them.
        trusts_overrides: False if some come from stored state, which may not allow a network.
    """
    base_layer = _load_params(params_path)
    allow_workspace_networks(params_path.parent, base_layer)
    presets: ConfigTree = {"default": {}} | parse_mapping(
        base_layer.pop("presets", None), "presets"
    )
    for name, layer in presets.items():
        validate_keys(layer, SECTION_NAMES, f"presets.{name}", params_path.name)
        _validate_sections(layer or {}, f"presets.{name}.", params_path.name)
    preset = str(preset or base_layer.get("preset") or "default")
    if preset not in presets:
        raise PlantlabError(f"There is no preset '{preset}'; {format_suggestion(preset, presets)}")

    tree = _merge_trees({section: {} for section in SECTION_NAMES}, base_layer)
    tree = _apply_layer(tree, presets[preset] or {})
    for override in overrides:
        layer = _parse_override(override)
        validate_keys(layer, SECTION_NAMES, "", "--set")
        _validate_sections(layer, "", "--set")
        if trusts_overrides:
            allow_layer_networks(layer)
        tree = _apply_layer(tree, _merge_trees(_get_implied_values(layer), layer))
    return tree | {"preset": preset}


def parse_run_overrides(overrides: Iterable[str], network: str) -> ConfigTree:
    """Return the flat values that validated `--set` `overrides` give a run of `network`."""
    values: ConfigTree = {}
    for layer in map(_parse_override, overrides):
        values |= layer.get("train") or {}
        values |= (layer.get("networks") or {}).get(network) or {}
    return get_exact_duration_overrides(values) | values


def get_exact_duration_overrides(values: ConfigTree | None) -> ConfigTree:
    """Return the override that turns off `min_steps`, if `values` sets `epochs` or `passes`."""
    if values and ("epochs" in values or "passes" in values):
        return {"min_steps": 0}
    return {}


def _load_params(params_path: Path) -> ConfigTree:
    file_name = params_path.name
    params = parse_mapping(parse_yaml(params_path, file_name), file_name)
    format_version = str(params.get("format", FORMAT_VERSION))
    if not format_version.isdecimal():
        raise PlantlabError(
            f"In {file_name}, format must be a whole number, not '{format_version}'."
        )
    validate_format_version(int(format_version), FORMAT_VERSION, params_path)
    validate_keys(params, TOP_LEVEL_KEYS, "", file_name)
    _validate_sections(params, "", file_name)
    return params


def _apply_layer(tree: ConfigTree, layer: ConfigTree) -> ConfigTree:
    """Merge `layer` into `tree`. Its values for all networks replace earlier per-network ones."""
    shared_keys_by_section = {
        "networks": layer.get("train") or {},
        "search": (layer.get("search") or {}).get(ALL_NETWORKS_KEY) or {},
    }
    for section, shared_keys in shared_keys_by_section.items():
        for network, values in tree[section].items():
            if network != ALL_NETWORKS_KEY:
                tree[section][network] = {
                    key: value for key, value in (values or {}).items() if key not in shared_keys
                }
    return _merge_trees(tree, layer)


def _merge_trees(base: Any, override: Any) -> Any:
    """Merge two mappings recursively. For any other types, return `override`."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    merged = dict(base)
    for key, value in override.items():
        # A null section changes nothing, but a null in a search space removes that range.
        if value is not None or not _is_section(base.get(key)):
            merged[key] = _merge_trees(base.get(key), value)
    return merged


def _is_section(value: Any) -> bool:
    """Return whether `value` is a mapping other than a `Range`."""
    return isinstance(value, dict) and "low" not in value


def _get_implied_values(layer: ConfigTree) -> ConfigTree:
    """Return the values that make a `--set` exact: not searched, and not raised by `min_steps`."""
    train_values = layer.get("train") or {}
    values_by_network = layer.get("networks") or {}
    fixed_values = {ALL_NETWORKS_KEY: train_values, **values_by_network}
    return {
        "search": {name: dict.fromkeys(values or {}) for name, values in fixed_values.items()},
        "train": get_exact_duration_overrides(train_values),
        "retrain": {"train": get_exact_duration_overrides(train_values) | train_values},
        "networks": {
            name: get_exact_duration_overrides(values) for name, values in values_by_network.items()
        },
    }


def _parse_override(override: str) -> ConfigTree:
    """Convert `a.b=value` to `{"a": {"b": value}}`, parsing the value as YAML."""
    key, separator, value_text = override.partition("=")
    if not separator:
        raise PlantlabError(f"--set takes key=value, such as train.epochs=3, not '{override}'.")
    section, *subkeys = key.strip().split(".")
    if section in PER_NETWORK_SECTIONS and ":" in key:
        # In `module:factory`, only the module has dots.
        module_name, _, remaining_keys = ".".join(subkeys).partition(":")
        factory_name, *subkeys = remaining_keys.split(".")
        subkeys = [f"{module_name}:{factory_name}", *subkeys]
    elif section in PER_NETWORK_SECTIONS and len(subkeys) > 2:
        # A timm model name may contain dots, so it is all that precedes the trailing keys.
        trailing_key_count = 2 if subkeys[-1] in get_field_names(Range) else 1
        subkeys = [".".join(subkeys[:-trailing_key_count]), *subkeys[-trailing_key_count:]]
    tree = parse_yaml(value_text, f"--set {key}")
    for subkey in reversed([section, *subkeys]):
        tree = {subkey: tree}
    return tree


def _validate_sections(layer: ConfigTree, key_prefix: str, source_name: str) -> None:
    """Raise if any section of `layer` has an unknown key."""

    def validate_fields(values: Any, config_class: type, key_path: str) -> None:
        validate_keys(values, get_field_names(config_class), key_prefix + key_path, source_name)

    for section, config_class in SECTION_CLASSES.items():
        validate_fields(layer.get(section), config_class, section)
    validate_fields((layer.get("retrain") or {}).get("train"), TrainingConfig, "retrain.train")
    validate_fields((layer.get("data") or {}).get("split"), SplitConfig, "data.split")
    for section in PER_NETWORK_SECTIONS:
        for network, values in parse_mapping(layer.get(section), key_prefix + section).items():
            key_path = f"{key_prefix}{section}.{network}"
            # A custom network's keys need its code, so `build_run_config` validates those.
            if network == ALL_NETWORKS_KEY or not is_custom_network(str(network)):
                _validate_network_name(section, network, key_path, source_name)
                known_keys = get_field_names(TrainingConfig)
                if network != ALL_NETWORKS_KEY:
                    known_keys += get_field_names(get_config_class(str(network)))
                validate_keys(values, known_keys, key_path, source_name)
            for key, domain in parse_mapping(values, key_path).items():
                if section == "search" and isinstance(domain, dict):
                    validate_fields(domain, Range, f"search.{network}.{key}")


def _validate_network_name(section: str, network: Any, key_path: str, source_name: str) -> None:
    """Reject a misspelling of a built-in network. Any other name may be a timm model."""
    suggestion = format_suggestion(str(network), NETWORKS)
    has_close_match = suggestion.endswith("?")
    if network not in NETWORKS and has_close_match:
        raise PlantlabError(f"{source_name} has an unknown key '{key_path}'; {suggestion}")
    if section == "networks" and network == ALL_NETWORKS_KEY:
        raise PlantlabError(
            f"{source_name} has an unknown key '{key_path}'; "
            "settings for all networks go under train."
        )
