"""A node of an external cluster gets a custom network's code, and refuses another version."""

import os
import shutil
from unittest.mock import patch

import pytest

from plantmodels.common.errors import InfrastructureError
from plantmodels.networks.custom import factory
from tasks.config.custom_networks import record_trained_network
from tasks.config.loader import load_settings
from tasks.execution.network_environment import list_snapshot_directories, validate_network_code
from tests.support.custom_networks import NETWORK_NAME, change_architecture, write_source_files


@pytest.fixture
def config(params_path, tmp_path, monkeypatch, hide_network_snapshots):
    """The driver's config, in a process that has not imported the network since."""
    root = tmp_path / "workspace"
    write_source_files(root)
    monkeypatch.setattr(factory, "_factories", {})
    with patch.dict(os.environ):
        path = shutil.copyfile(params_path, root / "params.yaml")
        config = load_settings(path, network=NETWORK_NAME).run_configs[NETWORK_NAME]
        record_trained_network(root, NETWORK_NAME, config.model.code_hash)
        factory._factories.clear()
        yield config


def test_node_without_the_workspace_imports_the_uploaded_snapshot(config, tmp_path, monkeypatch):
    (snapshot_directory,) = list_snapshot_directories()
    shutil.copytree(snapshot_directory, tmp_path / "node" / snapshot_directory.name)
    monkeypatch.syspath_prepend(tmp_path / "node")  # as Ray does for `py_modules`
    shutil.rmtree(tmp_path / "workspace")

    validate_network_code(config)

    source = factory.load_factory(NETWORK_NAME, config.model.code_hash).source
    assert source.root.is_relative_to(tmp_path / "node")


def test_node_with_only_another_version_stops_the_flow(config, tmp_path):
    shutil.rmtree(tmp_path / "workspace/.plantlab")
    change_architecture(tmp_path / "workspace")

    with pytest.raises(InfrastructureError, match="install the same version"):
        validate_network_code(config)
