"""Find the sweep that `--resume` or `--extend` refers to, and reject one whose inputs changed."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.common.identity import get_identity_values
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.config.schema import Settings
from tasks.config.search_space import Range
from tasks.datasets.locations import resolve_location
from tasks.datasets.transactions import open_store
from tasks.runs.state_store import FlowStateStore, find_latest_finished_sweep

CHANGEABLE_SWEEP_SETTINGS = ("budget", "cpus_per_trial", "gpus_per_trial")
MAX_DISPLAYED_CHANGES = 3
MAX_ADDED_TRIALS = 10_000


@dataclass(frozen=True)
class SweepRequest:
    """The options that a user gave to a sweep."""

    data: str | None = None
    preset: str | None = None
    budget: str | None = None
    overrides: tuple[str, ...] = ()
    resumed_flow_id: str | None = None
    added_trial_count: int = 0  # for each network, if a finished sweep is extended

    @classmethod
    def from_arguments(
        cls,
        base_directory: Path,
        data: str | None,
        preset: str | None,
        budget: str | None,
        overrides: Sequence[str] | None,
    ) -> "SweepRequest":
        """Create a request, with a relative `data` resolved against `base_directory`."""
        location = resolve_location(data, base_directory) if data else None
        return cls(location, preset or None, budget or None, tuple(overrides or ()))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "SweepRequest":
        """Deserialize the output of `to_dict`."""
        return cls(data["data"], data["preset"], data["budget"], tuple(data["overrides"]))

    def to_dict(self) -> dict[str, Any]:
        """Serialize the options for the flow's state."""
        return {
            "data": self.data,
            "preset": self.preset,
            "budget": self.budget,
            "overrides": list(self.overrides),
        }

    def load_settings(self, workspace: Workspace) -> Settings:
        """Load the workspace's settings with these options applied."""
        return load_settings(
            workspace.params_path,
            self.preset,
            self.overrides,
            self.budget,
            trusts_overrides=not self.resumed_flow_id,  # they then come from the flow's state
        )


def save_request(state_store: FlowStateStore, request: SweepRequest, settings: Settings) -> None:
    """Make the flow resumable. A resumed sweep keeps the `data` that it first had."""
    original_request = state_store.metadata.get("request")
    if original_request:
        request = replace(request, data=original_request["data"])
    state_store.update_metadata(
        request=request.to_dict(), identity=_get_identity(settings), last_start_time=time.time()
    )


def resolve_request(
    workspace: Workspace, request: SweepRequest, resume: bool, added_trial_count: int
) -> SweepRequest:
    """Merge `request` with the sweep that `--resume` or `--extend` refers to, if either is set."""
    if resume and added_trial_count:
        raise PlantlabError(
            "--resume and --extend exclude each other; --resume alone continues an extension."
        )
    if added_trial_count:
        return resolve_extension_request(workspace, request, added_trial_count)
    return resolve_resume_request(workspace, request) if resume else request


def resolve_resume_request(workspace: Workspace, request: SweepRequest) -> SweepRequest:
    """Merge `request` with the latest interrupted sweep that is compatible with it.

    If no sweep is interrupted, a request with options is returned unchanged, so that a batch
    scheduler can requeue one command.
    """
    with FlowStateStore.acquire_abandoned(workspace) as state_stores:
        interrupted_sweeps = [store for store in state_stores if store.is_resumable]
    if not interrupted_sweeps and request == SweepRequest():
        raise PlantlabError(
            "No sweep here is interrupted, so there is nothing to resume; leave out --resume."
        )
    errors = []
    for state_store in interrupted_sweeps:
        try:
            return _merge_with_saved_sweep(workspace, request, state_store)
        except PlantlabError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return request


def resolve_extension_request(
    workspace: Workspace, request: SweepRequest, added_trial_count: int
) -> SweepRequest:
    """Merge `request` with the latest finished sweep."""
    if not 1 <= added_trial_count <= MAX_ADDED_TRIALS:
        raise PlantlabError(
            f"--extend must be from 1 to {MAX_ADDED_TRIALS} trials, not {added_trial_count}."
        )
    if request.budget or "sweep.budget" in _list_overridden_keys(request):
        raise PlantlabError(
            "--extend takes no budget, since its runs must be as long as the earlier ones; "
            "to save time, add fewer trials."
        )
    with FlowStateStore.acquire_abandoned(workspace) as state_stores:
        finished_sweep = find_latest_finished_sweep(state_stores)
    if finished_sweep is None:
        is_interrupted = any(store.is_resumable for store in state_stores)
        remedy = "finish the last one with --resume" if is_interrupted else "leave out --extend"
        raise PlantlabError(f"There is no finished sweep here to extend; {remedy}.")
    request = replace(request, budget="none", added_trial_count=added_trial_count)
    return _merge_with_saved_sweep(workspace, request, finished_sweep)


def is_sweep_interrupted(
    workspace: Workspace, preset: str | None, overrides: Sequence[str]
) -> bool:
    """Return whether a sweep with exactly these options can be resumed."""
    request = SweepRequest(preset=preset, overrides=tuple(overrides))
    try:
        resolved = resolve_resume_request(workspace, request)
    except PlantlabError:
        return False
    return bool(resolved.resumed_flow_id) and replace(resolved, resumed_flow_id=None) == request


def validate_resumed_flow(
    state_store: FlowStateStore, dataset_version: str, artifact_location: str
) -> None:
    """Reject continuing with another dataset version or another artifact store."""
    _validate_dataset_version(state_store, dataset_version)
    original_location = state_store.metadata["artifact_location"]
    if original_location != artifact_location:
        raise PlantlabError(
            f"The {_get_sweep_title(state_store)} keeps its checkpoints in {original_location}, "
            f"and this one would use {artifact_location}; set RAY_ADDRESS and DVC's remote as they "
            "were then."
        )


def _merge_with_saved_sweep(
    workspace: Workspace, request: SweepRequest, state_store: FlowStateStore
) -> SweepRequest:
    original = SweepRequest.from_dict(state_store.metadata["request"] or {})
    if request.data and Path(request.data).resolve() != Path(original.data or "").resolve():
        raise PlantlabError(
            f"The {_get_sweep_title(state_store)} did not train on {request.data}; "
            f"leave out --data or {_get_option_name(state_store)}."
        )
    # Later overrides win, so one that is repeated with another value is detected as a change.
    inherited_overrides = [item for item in original.overrides if item not in request.overrides]
    is_budget_overridden = "sweep.budget" in _list_overridden_keys(request)
    inherited_budget = None if is_budget_overridden else original.budget
    merged = replace(
        request,
        preset=request.preset or original.preset,
        budget=request.budget or inherited_budget,
        overrides=(*inherited_overrides, *request.overrides),
        resumed_flow_id=state_store.flow_id,
    )
    _validate_identity(state_store, merged.load_settings(workspace))
    _validate_dataset_version(state_store, open_store(workspace).load_manifest().id)
    return merged


def _list_overridden_keys(request: SweepRequest) -> list[str]:
    return [override.partition("=")[0].strip() for override in request.overrides]


def _get_identity(settings: Settings) -> dict[str, Any]:
    """Return the settings that decide a sweep's runs and its promotion, by `params.yaml` key."""
    identity: dict[str, Any] = {"name": settings.name, "data.overlay": settings.data.overlay}
    for name, value in get_identity_values(settings.sweep).items():
        if name not in CHANGEABLE_SWEEP_SETTINGS:
            identity[f"sweep.{name}"] = value
    for name, value in get_identity_values(settings.gate).items():
        identity[f"gate.{name}"] = value
    for network, config in settings.run_configs.items():
        for name, value in config.to_identity_dict().items():
            identity[f"networks.{network}.{name}"] = value
        for name, dimension in settings.search_spaces[network].items():
            is_range = isinstance(dimension, Range)
            identity[f"search.{network}.{name}"] = vars(dimension) if is_range else dimension
    return json.loads(json.dumps(identity))


def _validate_identity(state_store: FlowStateStore, settings: Settings) -> None:
    original = state_store.metadata["identity"]
    current = _get_identity(settings)
    changes = [
        f"{key} was {json.dumps(original.get(key))} and is {json.dumps(current.get(key))}"
        for key in original | current
        if original.get(key) != current.get(key)
    ]
    if not changes:
        return
    summary = "; ".join(changes[:MAX_DISPLAYED_CHANGES])
    if len(changes) > MAX_DISPLAYED_CHANGES:
        summary += f", and {len(changes) - MAX_DISPLAYED_CHANGES} more"
    raise PlantlabError(
        f"The {_get_sweep_title(state_store)} had other settings ({summary}); "
        f"put them back, or leave out {_get_option_name(state_store)}."
    )


def _validate_dataset_version(state_store: FlowStateStore, dataset_version: str) -> None:
    # An overlay's id is `<version>+<overlay>`, and the overlay is part of the identity.
    original = state_store.metadata["dataset_version"].partition("+")[0]
    current = dataset_version.partition("+")[0]
    if original != current:
        raise PlantlabError(
            f"The {_get_sweep_title(state_store)} trained on dataset version {original}, and the "
            f"dataset is at {current}; leave out {_get_option_name(state_store)}, or run "
            f"`plantlab data checkout {original}` and repeat this without --data."
        )


def _get_sweep_title(state_store: FlowStateStore) -> str:
    return "finished sweep" if state_store.is_extendable else "interrupted sweep"


def _get_option_name(state_store: FlowStateStore) -> str:
    return "--extend" if state_store.is_extendable else "--resume"
