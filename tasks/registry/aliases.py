"""Move the registry's aliases, and record each change in the registered model's tags."""

import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import CHAMPION, PREVIOUS, ModelRegistry, describe_alias
from tasks.registry.promotion_lock import acquire_promotion_lock

HISTORY_TAG_PREFIX = "history."
HISTORY_COLUMNS = ("time", "alias", "version", "replaced", "by", "reason")
MAX_REASON_LENGTH = 600
TRIGGER_GATE = "gate"
TRIGGER_PROMOTE = "promote"
TRIGGER_ROLLBACK = "rollback"


@dataclass(frozen=True)
class AliasChange:
    """One entry of the alias history."""

    timestamp: str
    alias: str
    version: str
    replaced_version: str  # empty if the alias was unset
    trigger: str
    reason: str

    @classmethod
    def from_dict(cls, values: dict[str, str]) -> Self:
        """Parse the stored form."""
        return cls(
            timestamp=values["time"],
            alias=values["alias"],
            version=values["version"],
            replaced_version=values["replaced"],
            trigger=values["by"],
            reason=values["reason"],
        )

    def to_dict(self) -> dict[str, str]:
        """Return the stored form, whose keys are `HISTORY_COLUMNS`."""
        return {
            "time": self.timestamp,
            "alias": self.alias,
            "version": self.version,
            "replaced": self.replaced_version,
            "by": self.trigger,
            "reason": self.reason,
        }


def read_alias_history(registry: ModelRegistry) -> list[AliasChange]:
    """Return every recorded alias change, oldest first."""
    return [
        AliasChange.from_dict(json.loads(value))
        for key, value in sorted(registry.get_model_tags().items())
        if key.startswith(HISTORY_TAG_PREFIX)
    ]


def move_alias(
    registry: ModelRegistry, alias: str, version: str, trigger: str, reason: str
) -> None:
    """Point `alias` at `version`, update `previous`, and record the change.

    The caller holds the promotion lock.
    """
    aliases = registry.get_aliases()
    if CHAMPION in aliases and PREVIOUS in aliases and not read_alias_history(registry):
        # This registry predates the history. A rollback needs its last change of champion.
        _record_change(
            registry,
            CHAMPION,
            aliases[CHAMPION],
            aliases[PREVIOUS],
            TRIGGER_GATE,
            "before this history",
        )
    replaced_version = aliases.get(alias, "")
    registry.set_alias(alias, version)
    if alias == CHAMPION and replaced_version:
        if trigger == TRIGGER_ROLLBACK:
            registry.set_alias(PREVIOUS, _find_preceding_champion(registry, version))
        else:
            registry.set_alias(PREVIOUS, replaced_version)
    _record_change(registry, alias, version, replaced_version, trigger, reason)


def complete_interrupted_move(
    registry: ModelRegistry, alias: str, version: str, replaced_version: str, reason: str
) -> None:
    """Finish a `move_alias` by the gate that was interrupted after it had set `alias`."""
    history = read_alias_history(registry)
    if any(change.alias == alias and change.version == version for change in history):
        return
    if alias == CHAMPION and replaced_version:
        registry.set_alias(PREVIOUS, replaced_version)
    _record_change(registry, alias, version, replaced_version, TRIGGER_GATE, reason)


def promote_version(
    workspace: Workspace,
    registry: ModelRegistry,
    reference: str,
    reason: str,
    alias: str = CHAMPION,
) -> str:
    """Point `alias` at the version that `reference` names, bypassing the gate, and return it."""
    registry.resolve_version(reference)  # the lock needs an existing registered model
    with acquire_promotion_lock(workspace, registry):
        version = registry.resolve_version(reference)
        if version == registry.get_aliases().get(alias):
            raise PlantlabError(
                f"Version {version} is the {describe_alias(alias)} already; `plantlab models` "
                "lists the others."
            )
        overlay_name = registry.get_version(version).tags.get("split_overlay")
        if overlay_name is not None:
            raise PlantlabError(
                f"Version {version} was trained under an overlay ({overlay_name}) and has seen "
                "held-out leaves, so it cannot be promoted; train it again without one."
            )
        registry.load_model(version, "cpu")  # a version that does not load must get no alias
        move_alias(registry, alias, version, TRIGGER_PROMOTE, reason)
    return version


def roll_back_champion(workspace: Workspace, registry: ModelRegistry, reason: str) -> str:
    """Restore the previous champion, and return it. Each call goes one champion further back."""
    _get_previous_champion(registry)  # the lock needs an existing registered model
    with acquire_promotion_lock(workspace, registry):
        version = _get_previous_champion(registry)
        registry.load_model(version, "cpu")  # a version that does not load must get no alias
        move_alias(registry, CHAMPION, version, TRIGGER_ROLLBACK, reason)
    return version


def _record_change(
    registry: ModelRegistry,
    alias: str,
    version: str,
    replaced_version: str,
    trigger: str,
    reason: str,
) -> None:
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    change = AliasChange(
        timestamp, alias, version, replaced_version, trigger, reason[:MAX_REASON_LENGTH]
    )
    registry.set_model_tag(f"{HISTORY_TAG_PREFIX}{time.time_ns()}", json.dumps(change.to_dict()))
    if alias == CHAMPION:
        registry.describe_champion(version)


def _get_previous_champion(registry: ModelRegistry) -> str:
    version = registry.get_aliases().get(PREVIOUS)
    if not version:
        raise PlantlabError("There is no earlier champion; `plantlab promote` takes any version.")
    return version


def _find_preceding_champion(registry: ModelRegistry, restored_version: str) -> str | None:
    """Return the champion that `restored_version` replaced, if that version still exists."""
    champions = _build_champion_stack(read_alias_history(registry))
    # The last element is the champion that is being rolled back.
    if len(champions) < 3 or champions[-2] != restored_version:
        return None
    existing_versions = {str(model_version.version) for model_version in registry.list_versions()}
    return champions[-3] if champions[-3] in existing_versions else None


def _build_champion_stack(history: list[AliasChange]) -> list[str]:
    """Return the champions in order, without those that were rolled back."""
    champions: list[str] = []
    for change in history:
        if change.alias != CHAMPION:
            continue
        if change.replaced_version and champions[-1:] != [change.replaced_version]:
            champions.append(change.replaced_version)  # the alias was set directly in MLflow
        if change.trigger == TRIGGER_ROLLBACK:
            champions = champions[:-1]
        else:
            champions.append(change.version)
    return champions
