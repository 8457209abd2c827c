"""Load a workspace's settings as a sweep resolves them."""

from collections.abc import Iterable
from pathlib import Path

from tasks.common.workspace import Workspace
from tasks.config.adaptation import adapt_to_dataset
from tasks.config.loader import load_settings
from tasks.config.schema import Settings
from tasks.storage.store_selection import open_pixel_cache


def load_adapted_settings(root: Path, preset: str, overrides: Iterable[str] = ()) -> Settings:
    """Return the settings of the workspace at `root`, for its latest dataset version."""
    workspace = Workspace(root)
    manifest = open_pixel_cache(workspace).store.load_manifest()
    settings = load_settings(workspace.params_path, preset, overrides)
    return adapt_to_dataset(settings, manifest, is_sweep=True, budget=None)
