import os
from unittest.mock import patch

import pytest

from plantmodels.networks.custom import factory
from plantmodels.networks.custom.names import ALLOWED_NAMES_VARIABLE, allow_network
from plantmodels.networks.custom.source import ROOT_VARIABLE, SNAPSHOT_PARENT_VARIABLE
from tests.support.custom_networks import NETWORK_NAME, write_source_files


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch, hide_network_snapshots):
    """A directory with the network NETWORK_NAME, which is the only allowed one."""
    write_source_files(tmp_path)
    monkeypatch.setattr(factory, "_factories", {})
    monkeypatch.setattr(factory, "_reported_versions", set())
    variables = {
        ALLOWED_NAMES_VARIABLE: NETWORK_NAME,
        ROOT_VARIABLE: str(tmp_path),
        SNAPSHOT_PARENT_VARIABLE: str(tmp_path / "state"),
    }
    with patch.dict(os.environ, variables):
        yield tmp_path


@pytest.fixture
def define_network(root):
    """A function that writes a module with the function `create`, and returns its allowed name."""

    def write_module(source):
        write_source_files(root, {"mine.py": source})
        allow_network("mine:create")
        return "mine:create"

    return write_module
