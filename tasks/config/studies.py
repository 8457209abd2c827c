"""Studies: each variant of a network is trained with several seeds or cross-validation folds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.splitting.overlays import (
    RANDOM_OVERLAYS,
    format_fold_name,
    validate_overlay_name,
)
from plantmodels.networks.registry import NETWORKS, get_config_class
from tasks.config.loader import build_run_config, build_settings
from tasks.config.merge import get_exact_duration_overrides, merge_config_layers
from tasks.config.parsing import (
    ConfigTree,
    build_config,
    get_field_names,
    parse_mapping,
    parse_yaml,
    validate_keys,
)
from tasks.config.schema import Settings

BUILT_IN_STUDIES_PATH = Path(__file__).with_name("built_in_studies.yaml")
# One network's values for these may destroy another's pretrained weights.
LEARNING_RATE_KEYS = ("lr", "backbone_lr_scale", "frozen")
# Networks with no normalization layers, which do not converge at a high learning rate.
UNNORMALIZED_NETWORK_PATTERN = re.compile(r"(alexnet|vgg\d+)(\..*)?")
MIN_FOLDS = 3
MAX_FOLDS = 10
MAX_RUNS = 2000
LEAVE_OUT_OVERLAY = "without-"  # until the dataset gives the values of `leave_out`


@dataclass(frozen=True)
class StudyDefinition:
    """One entry under `studies`. The fields are its keys."""

    variants: dict[str, dict[str, Any] | None]
    title: str = ""
    note: str = ""
    network: str = "ea-hfa"
    preset: str | None = None
    overlay: str | None = None
    seeds: tuple[int, ...] | None = None
    folds: int | None = None
    leave_out: str | None = None  # a column; each of its values is the test split in turn
    faithfulness: bool = False
    # Published top-1 accuracy, by dataset and variant.
    published: dict[str, dict[str, str | float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.variants:
            raise PlantlabError("variants is empty; it must list one or more.")
        if self.folds is not None and not MIN_FOLDS <= self.folds <= MAX_FOLDS:
            raise PlantlabError(f"folds must be from {MIN_FOLDS} to {MAX_FOLDS}, not {self.folds}.")
        if self.folds and self.leave_out:
            raise PlantlabError("folds and leave_out both divide the photos; set only one.")


@dataclass(frozen=True)
class StudyRun:
    """One seed or fold of a variant."""

    name: str
    config: RunConfig
    overlay: str  # empty for the dataset's own splits


@dataclass(frozen=True)
class Study:
    """A study that is resolved into runs.

    Attributes:
        settings: Its `run_configs` are keyed by variant, not by network.
        runs_by_variant: The first variant is the reference that the others are compared with.
    """

    name: str
    definition: StudyDefinition
    settings: Settings
    runs_by_variant: dict[str, list[StudyRun]]


def load_study_definitions(params_path: Path) -> dict[str, StudyDefinition]:
    """Return the built-in studies and those in `params_path`, by name.

    Keys that `params_path` gives for a built-in study replace that study's own.
    """
    trees = parse_yaml(BUILT_IN_STUDIES_PATH, BUILT_IN_STUDIES_PATH.name)
    params = merge_config_layers(params_path, None, ())
    for key, values in parse_mapping(params.get("studies"), "studies").items():
        name = str(key)
        if not re.fullmatch(r"\w[\w-]{0,80}", name):
            raise PlantlabError(
                f"A study's name may hold only letters, digits, '-' and '_', not '{name}'."
            )
        validate_keys(values, get_field_names(StudyDefinition), f"studies.{name}", params_path.name)
        trees[name] = trees.get(name, {}) | (values or {})
    return {name: _build_definition(tree, f"studies.{name}") for name, tree in trees.items()}


def load_study(
    params_path: Path,
    name: str,
    preset: str | None,
    overrides: Sequence[str],
    column: str | None = None,
) -> Study:
    """Resolve the study `name` into its runs.

    `preset` and `overrides` take priority over the study's preset, overlay and seeds. A variant's
    own values take priority over both. `column` replaces the study's `leave_out`.
    """
    definitions = load_study_definitions(params_path)
    if name not in definitions:
        name = name.strip().lower()
    if name not in definitions:
        raise PlantlabError(f"There is no study '{name}'; {format_suggestion(name, definitions)}")
    definition = definitions[name]
    if column:
        if not definition.leave_out:
            raise PlantlabError(
                f"The study '{name}' leaves no column out, so it takes no --by {column}; use "
                "`plantlab study leave-one-out`."
            )
        definition = replace(definition, leave_out=column)
    all_overrides = [*_get_study_overrides(definition), *overrides]
    tree = merge_config_layers(params_path, preset or definition.preset, all_overrides)
    settings = build_settings(tree, network=definition.network)

    run_configs = {}
    runs_by_variant = {}
    for variant, raw_values in definition.variants.items():
        values = dict(raw_values or {})
        is_leave_out_variant = definition.leave_out and "overlay" not in values
        overlay = str(values.pop("overlay", settings.data.overlay) or "none")
        key_path = f"studies.{name}.variants.{variant}"
        config = _build_variant_config(tree, definition, values, key_path)
        config.training.validate_world_size(int(settings.sweep.gpus_per_trial or 0))
        run_configs[variant] = config
        seeds = settings.sweep.seeds[:1] if definition.leave_out else settings.sweep.seeds
        runs = _create_runs(config, overlay, seeds, definition.folds)
        runs_by_variant[variant] = (
            [replace(runs[0], overlay=LEAVE_OUT_OVERLAY)] if is_leave_out_variant else runs
        )
    run_count = sum(map(len, runs_by_variant.values()))
    if run_count > MAX_RUNS:
        raise PlantlabError(
            f"The study '{name}' has {run_count} runs, and the limit is {MAX_RUNS}; split it up."
        )
    settings = replace(
        settings,
        data=replace(settings.data, overlay="none"),
        run_configs=run_configs,
        search_spaces={variant: {} for variant in run_configs},
    )
    return Study(name, definition, settings, runs_by_variant)


def _build_definition(tree: ConfigTree, key_path: str) -> StudyDefinition:
    raw_variants = parse_mapping(tree.get("variants"), f"{key_path}.variants")
    variants = {str(name): values for name, values in raw_variants.items()}
    return build_config(StudyDefinition, tree | {"variants": variants}, key_path)


def _get_study_overrides(definition: StudyDefinition) -> list[str]:
    overrides = []
    if definition.overlay:
        overrides.append(f"data.overlay={definition.overlay}")
    if definition.seeds is not None:
        overrides.append(f"sweep.seeds={list(definition.seeds)}")
    return overrides


def _build_variant_config(
    tree: ConfigTree, definition: StudyDefinition, variant_values: ConfigTree, key_path: str
) -> RunConfig:
    study_network = definition.network
    network = str(variant_values.get("network") or study_network)
    config_keys = get_field_names(TrainingConfig, get_config_class(network))
    known_keys = {"network", "overlay", *config_keys} - {"seed"}
    validate_keys(variant_values, known_keys, key_path, "params.yaml")
    values = tree["networks"].get(network) or {}
    # An ensemble would hide the effect of a variant, but `leave_out` asks about the model in use.
    if values.get("transformer") == "auto" and not definition.leave_out:
        values = values | {"transformer": "none"}
    values = values | get_exact_duration_overrides(variant_values) | variant_values
    if network not in NETWORKS:
        values = _get_inherited_values(tree, study_network, network, values, key_path) | values
    return build_run_config(network, tree["train"] | values, key_path)


def _get_inherited_values(
    tree: ConfigTree, study_network: str, baseline: str, baseline_values: ConfigTree, key_path: str
) -> ConfigTree:
    """Return the training values that `baseline` inherits from `study_network`.

    It inherits the learning rates only if both are trained from scratch and it has normalization
    layers. Otherwise those of the `train` section apply.
    """
    study_values = tree["networks"].get(study_network) or {}
    inherited_keys = {"pretrained", *get_field_names(TrainingConfig)}
    if (
        _is_pretrained(study_network, study_values, key_path)
        or _is_pretrained(baseline, study_values | baseline_values, key_path)
        or UNNORMALIZED_NETWORK_PATTERN.fullmatch(baseline)
    ):
        inherited_keys.difference_update(LEARNING_RATE_KEYS)
    return {key: value for key, value in study_values.items() if key in inherited_keys}


def _is_pretrained(network: str, values: ConfigTree, key_path: str) -> bool:
    return getattr(build_config(get_config_class(network), values, key_path), "pretrained", False)


def _create_runs(
    config: RunConfig, overlay: str, seeds: Sequence[int], fold_count: int | None
) -> list[StudyRun]:
    """Return one run per seed, or one per fold with the first seed if `fold_count` is set."""
    if overlay == "none":
        overlay = ""
    else:
        validate_overlay_name(overlay)
    if not fold_count:
        return [
            StudyRun(f"seed {seed}", config.apply_overrides(seed=seed), overlay) for seed in seeds
        ]
    if overlay and overlay not in RANDOM_OVERLAYS:
        raise PlantlabError(
            f"Folds cannot be drawn under the {overlay} overlay; leave one of the two out."
        )
    fold_config = config.apply_overrides(seed=seeds[0])
    is_grouped = not overlay
    return [
        StudyRun(f"fold {fold}", fold_config, format_fold_name(fold, fold_count, is_grouped))
        for fold in range(1, fold_count + 1)
    ]
