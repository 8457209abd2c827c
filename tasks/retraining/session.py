"""The options of a retraining poll, and the services that its tasks share."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion

from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings_without_code
from tasks.datasets.transactions import open_store
from tasks.registry.model_registry import (
    CHAMPION,
    ModelRegistry,
    format_override_hint,
    get_verdict_tag,
    open_registry,
)
from tasks.retraining.scanner import scan_inbox
from tasks.retraining.status import PollRecorder


@dataclass(frozen=True)
class RetrainOptions:
    """The options of `plantlab retrain`."""

    preset: str | None = None
    overrides: Sequence[str] = ()
    accept: bool = False  # ingest batches whose labels look swapped
    force: bool = False  # train, however little has changed


class PollSession:
    """What a poll found when it started. Tasks read these attributes, and never assign them.

    Not a dataclass, which Prefect would traverse and copy for each task.
    """

    def __init__(
        self,
        workspace: Workspace,
        options: RetrainOptions,
        recorder: PollRecorder,
        exit_stack: ExitStack,
    ) -> None:
        self.workspace = workspace
        self.options = options
        self.recorder = recorder
        self.settings = load_settings_without_code(
            workspace.params_path, options.preset, options.overrides
        )
        self.store = open_store(workspace)
        self.registry = open_registry(workspace)
        self.champion_version = self.registry.get_aliases().get(CHAMPION)
        self.rejection_note = "" if self.champion_version else format_rejection_note(self.registry)
        self.inbox = scan_inbox(workspace, self.settings, self.store.load_manifest(), exit_stack)
        if options.accept:
            self.inbox.state.held_batches.clear()


def find_latest_challenger(registry: ModelRegistry) -> ModelVersion | None:
    """Return the latest model version that the gate evaluated for the champion alias."""
    verdict_tag = get_verdict_tag(CHAMPION)
    challengers = [version for version in registry.list_versions() if verdict_tag in version.tags]
    return challengers[-1] if challengers else None


def format_rejection_note(registry: ModelRegistry) -> str:
    """Explain why `registry` has no champion; empty if the gate has evaluated no model."""
    challenger = find_latest_challenger(registry)
    if not challenger:
        return ""
    reason = challenger.tags[get_verdict_tag(CHAMPION)]
    return f"There is no champion ({reason}). {format_override_hint(str(challenger.version))}"
