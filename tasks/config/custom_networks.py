"""Allow the custom networks that the user has named: in `params.yaml`, or in a command."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plantmodels.networks.custom.factory import load_factory
from plantmodels.networks.custom.names import WORKSPACE_NAMES_VARIABLE, allow_in_workspace
from plantmodels.networks.custom.source import ROOT_VARIABLE, SNAPSHOT_PARENT_VARIABLE
from tasks.common.workspace import STATE_DIRECTORY_NAME
from tasks.config.parsing import ConfigTree

TRAINED_NAMES_FILE_NAME = "allowed-networks.txt"  # in the workspace's state, one name a line


def allow_workspace_networks(workspace_root: Path, params: ConfigTree) -> None:
    """Allow the networks that `params` names or that were trained here, and locate their code."""
    state_directory = workspace_root.resolve() / STATE_DIRECTORY_NAME
    if os.environ.get(ROOT_VARIABLE) != str(state_directory.parent):
        os.environ[WORKSPACE_NAMES_VARIABLE] = ""  # the same name may be other code here
    os.environ[ROOT_VARIABLE] = str(state_directory.parent)
    os.environ[SNAPSHOT_PARENT_VARIABLE] = str(state_directory)
    for layer in (params, *_get_mapping(params, "presets").values()):
        allow_layer_networks(layer)
    for name in (*_list_study_networks(params), *_read_trained_names(state_directory)):
        allow_in_workspace(str(name))


def allow_layer_networks(layer: Any) -> None:
    """Allow the networks that one layer of settings names."""
    swept_names = _get_mapping(layer, "sweep").get("networks")
    if not isinstance(swept_names, list):
        swept_names = str(swept_names).split(",")
    for name in (*swept_names, *_get_mapping(layer, "networks"), *_get_mapping(layer, "search")):
        allow_in_workspace(str(name).strip())


def record_trained_network(workspace_root: Path, name: str, code_hash: str) -> None:
    """Keep the custom network `name` allowed for later commands, and save its code's snapshot."""
    state_directory = workspace_root / STATE_DIRECTORY_NAME
    load_factory(name, code_hash).source.save_snapshot(state_directory)
    if ":" in name and name not in _read_trained_names(state_directory):
        with (state_directory / TRAINED_NAMES_FILE_NAME).open("a") as file:
            file.write(f"{name}\n")


def _list_study_networks(params: ConfigTree) -> Iterator[Any]:
    for study in _get_mapping(params, "studies").values():
        for values in (study, *_get_mapping(study, "variants").values()):
            if isinstance(values, dict):
                yield values.get("network")


def _read_trained_names(state_directory: Path) -> list[str]:
    try:
        return (state_directory / TRAINED_NAMES_FILE_NAME).read_text().split()
    except OSError:  # it is absent, or in another user's state directory
        return []


def _get_mapping(parent: Any, key: str) -> ConfigTree:
    """Return `parent[key]` if both are mappings. The loader reports any other type."""
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}
