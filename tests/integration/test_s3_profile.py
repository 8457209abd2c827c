"""A DVC remote with a `profile`, on a driver that has it and on a node that does not."""

import json

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.storage import s3_artifact_store
from tasks.storage.aws_profile import add_profile_location
from tasks.storage.dvc_objects import get_object_path
from tasks.storage.store_selection import open_artifact_store
from tests.support.s3_server import BUCKET

LISTING_MD5 = f"{'0' * 32}.dir"
DVC_CONFIG = f"""\
[core]
    remote = team
['remote "team"']
    url = s3://{BUCKET}/profile
    profile = farm
"""
PROFILE_KEYS = "aws_access_key_id = profile-key\naws_secret_access_key = profile-secret\n"
UNUSED_ENDPOINT = "http://127.0.0.1:1"  # never contacted


@pytest.fixture
def aws_config_path(tmp_path, monkeypatch):
    """The AWS configuration file, with no variable that overrides its endpoint or region."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "config"
    s3_artifact_store._get_cached_client.cache_clear()


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text(DVC_CONFIG)
    lock = {"stages": {"ingest": {"outs": [{"md5": LISTING_MD5}]}}}
    (tmp_path / "dvc.lock").write_text(json.dumps(lock))
    return Workspace(tmp_path)


def test_node_without_the_profile_reaches_its_server_with_its_own_keys(
    s3_client, workspace, aws_config_path, monkeypatch
):
    listing = json.dumps([{"relpath": "index.json", "md5": "1" * 32}])
    s3_client.put_object(Bucket=BUCKET, Key=get_object_path("profile", LISTING_MD5), Body=listing)
    endpoint_url = s3_client.meta.endpoint_url
    profile_keys = "aws_access_key_id = test\naws_secret_access_key = test-secret\n"
    aws_config_path.write_text(f"[profile farm]\nendpoint_url = {endpoint_url}\n{profile_keys}")
    store = open_artifact_store(workspace, "leaves", has_remote_nodes=True)
    store.upload("checkpoint", workspace.root / "dvc.lock")

    aws_config_path.unlink()
    s3_artifact_store._get_cached_client.cache_clear()
    monkeypatch.setenv("AWS_ENDPOINT_URL", UNUSED_ENDPOINT)  # the node's default server

    assert store._client.meta.endpoint_url == endpoint_url
    assert store.exists("checkpoint")
    assert "test-secret" not in dict(store.options).values()


def test_node_with_the_profile_uses_its_keys(aws_config_path):
    aws_config_path.write_text(f"[profile farm]\n{PROFILE_KEYS}")
    options = (("profile", "farm"), ("endpointurl", UNUSED_ENDPOINT))
    store = s3_artifact_store.S3ArtifactStore(f"s3://{BUCKET}", "leaves", options)
    assert store._client._get_credentials().access_key == "profile-key"


def test_driver_without_the_profile_is_an_error(workspace, aws_config_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", UNUSED_ENDPOINT)
    with pytest.raises(PlantlabError, match="aws configure --profile farm"):
        open_artifact_store(workspace, "leaves", has_remote_nodes=True)


@pytest.mark.parametrize(
    ("remote_options", "variables", "expected_options"),
    [
        ({}, {}, {"endpointurl": "http://services", "region": "eu-west-1"}),
        ({"endpointurl": "http://remote"}, {}, {"region": "eu-west-1"}),
        ({}, {"AWS_ENDPOINT_URL": "http://variable", "AWS_DEFAULT_REGION": "us-east-2"}, {}),
        ({}, {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"}, {"region": "eu-west-1"}),
    ],
)
def test_only_the_profile_settings_in_effect_are_added(
    aws_config_path, monkeypatch, remote_options, variables, expected_options
):
    aws_config_path.write_text(
        f"[profile farm]\n{PROFILE_KEYS}region = eu-west-1\nendpoint_url = http://profile\n"
        "services = local\n[services local]\ns3 =\n  endpoint_url = http://services\n"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    remote_options = remote_options | {"profile": "farm"}
    assert add_profile_location(remote_options) == remote_options | expected_options
