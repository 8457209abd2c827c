"""The choice of an artifact store, from DVC's configuration."""

import pytest

from tasks.common.workspace import Workspace
from tasks.storage import dvc
from tasks.storage.artifact_store import LocalArtifactStore
from tasks.storage.store_selection import open_artifact_store

S3_CONFIG = """\
[core]
    remote = Team
['remote "Team"']
    url = s3://leaves/prefix
    endpointurl = http://127.0.0.1:8333
    ssl_verify = false
"""


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text(S3_CONFIG)
    return Workspace(tmp_path)


def write_local_config(workspace, line):
    (workspace.root / ".dvc/config.local").write_text(f"['remote \"Team\"']\n    {line}\n")


def test_s3_options_are_strings_and_include_the_local_config(workspace):
    write_local_config(workspace, "access_key_id = key")

    options = dvc.get_s3_remote_options(workspace)

    assert options["url"] == "s3://leaves/prefix"
    assert options["endpointurl"] == "http://127.0.0.1:8333"
    assert options["access_key_id"] == "key"
    assert options["ssl_verify"].lower() == "false"


def test_local_remote_has_no_s3_options(workspace):
    (workspace.root / ".dvc/config").write_text(dvc.DEFAULT_CONFIG)
    assert dvc.get_s3_remote_options(workspace) is None


def test_single_node_uses_the_workspace(workspace):
    store = open_artifact_store(workspace, "leaves", has_remote_nodes=False)
    assert isinstance(store, LocalArtifactStore)
    assert store.root == workspace.root / ".plantlab"


def test_remote_with_an_unsupported_option_is_not_used(workspace, capsys):
    write_local_config(workspace, "credentialpath = credentials")

    store = open_artifact_store(workspace, "leaves", has_remote_nodes=True)

    assert isinstance(store, LocalArtifactStore)
    assert "credentialpath" in capsys.readouterr().err
