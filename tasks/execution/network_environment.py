"""Give a Ray worker the driver's custom networks, also on a connection that the user opened."""

import os
from pathlib import Path

from plantmodels.common.errors import InfrastructureError
from plantmodels.config import RunConfig
from plantmodels.networks.custom.config import CustomConfig
from plantmodels.networks.custom.factory import load_factory
from plantmodels.networks.custom.names import ALLOWED_NAMES_VARIABLE, WORKSPACE_NAMES_VARIABLE
from plantmodels.networks.custom.source import (
    ROOT_VARIABLE,
    SNAPSHOT_DIRECTORY_NAME,
    SNAPSHOT_PARENT_VARIABLE,
)


def get_network_variables() -> dict[str, str]:
    """Return the environment variables that allow and locate this process's custom networks."""
    names = (
        ALLOWED_NAMES_VARIABLE,
        WORKSPACE_NAMES_VARIABLE,
        ROOT_VARIABLE,
        SNAPSHOT_PARENT_VARIABLE,
    )
    return {name: os.environ.get(name, "") for name in names}


def list_snapshot_directories() -> list[Path]:
    """Return the workspace's directory of custom networks' code, if it has one."""
    parent = os.environ.get(SNAPSHOT_PARENT_VARIABLE)
    return list(Path(parent).glob(SNAPSHOT_DIRECTORY_NAME)) if parent else []


def validate_network_code(config: RunConfig) -> None:
    """Raise unless this process has the version of a custom network that the driver has."""
    if not isinstance(config.model, CustomConfig):
        return
    source = load_factory(config.network, config.model.code_hash).source
    if source.code_hash != config.model.code_hash:
        raise InfrastructureError(
            f"A worker has other code for '{config.network}' than the driver, in {source.root}; "
            "install the same version of its package on every node."
        )
