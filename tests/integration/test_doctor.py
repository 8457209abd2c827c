"""The doctor's checks of the services, in this process and against real servers."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.diagnostics.mlflow_checks import check_mlflow
from tasks.diagnostics.node_inspection import NodeExpectation, get_package_versions, inspect_node
from tasks.diagnostics.prefect_checks import check_prefect
from tasks.diagnostics.results import CheckContext, Status
from tasks.diagnostics.store_probe import open_store_probe
from tasks.diagnostics.workspace_checks import check_dvc_remote
from tasks.services.endpoints import find_free_port
from tests.support.s3_fault_proxy import start_fault_proxy
from tests.support.s3_server import BUCKET


@pytest.fixture
def workspace(empty_workspace):
    with empty_workspace.activate():
        yield Workspace(empty_workspace.root)


def run_check(check, workspace):
    (result,) = check(CheckContext(workspace, timeout_seconds=240))
    return result


def set_default_remote(workspace, url, **options):
    lines = ["[core]", "remote = store", "['remote \"store\"']", f"url = {url}"]
    lines += [f"{name} = {value}" for name, value in options.items()]
    (workspace.root / ".dvc" / "config.local").write_text("\n".join(lines))


def count_objects(s3_client, prefix):
    return s3_client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["KeyCount"]


def test_probe_creates_no_directory_for_an_unused_local_remote(workspace, tmp_path):
    set_default_remote(workspace, tmp_path / "new" / "remote")
    assert run_check(check_dvc_remote, workspace).status is Status.PASSED
    assert list(tmp_path.iterdir()) == []


def test_s3_remote_is_probed_and_left_empty(s3_client, workspace):
    set_default_remote(workspace, f"s3://{BUCKET}/doctor", endpointurl=s3_client.meta.endpoint_url)

    assert run_check(check_dvc_remote, workspace).status is Status.PASSED
    with open_store_probe(workspace) as verify_store:
        verify_store()

    assert count_objects(s3_client, "doctor/") == 0


@pytest.mark.parametrize(("method", "expected_operation"), [("PUT", "Writing"), ("GET", "Reading")])
def test_denied_s3_operation_is_named(s3_client, workspace, method, expected_operation):
    with start_fault_proxy(s3_client.meta.endpoint_url) as proxy:
        set_default_remote(workspace, f"s3://{BUCKET}/doctor", endpointurl=proxy.url)
        proxy.inject_fault("AccessDenied", method, "plantlab-doctor-", count=99)
        with pytest.raises(PlantlabError, match=f"^{expected_operation} .* 'store'"):
            run_check(check_dvc_remote, workspace)
    assert count_objects(s3_client, "doctor/") == 0


def test_missing_bucket_is_not_created(s3_client, workspace):
    set_default_remote(workspace, "s3://absent/doctor", endpointurl=s3_client.meta.endpoint_url)
    with pytest.raises(PlantlabError, match="no bucket 'absent'"):
        run_check(check_dvc_remote, workspace)
    assert "absent" not in [bucket["Name"] for bucket in s3_client.list_buckets()["Buckets"]]


def test_workspace_database_is_neither_created_nor_changed(workspace, workspace_factory):
    database_path = workspace.get_state_directory("mlflow") / "mlflow.db"
    assert run_check(check_mlflow, workspace).status is Status.PASSED
    assert not database_path.exists()

    workspace_factory.install_mlflow_schema(workspace.root)
    assert "reads the workspace's database" in run_check(check_mlflow, workspace).message

    with closing(sqlite3.connect(database_path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(PlantlabError, match="upgrade mlflow"):
        run_check(check_mlflow, workspace)


def test_missing_external_database_is_not_created(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    assert run_check(check_mlflow, None).status is Status.WARNING
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("check", "variable"),
    [(check_mlflow, "MLFLOW_TRACKING_URI"), (check_prefect, "PREFECT_API_URL")],
)
def test_unreachable_server_names_its_variable(check, variable, monkeypatch):
    monkeypatch.setenv(variable, f"http://127.0.0.1:{find_free_port([0])}/api")
    with pytest.raises(PlantlabError, match=variable):
        run_check(check, None)


def test_external_prefect_server_is_queried(prefect_server, empty_workspace):
    with empty_workspace.activate(use_prefect=True):
        result = run_check(check_prefect, Workspace(empty_workspace.root))
    assert result.status is Status.PASSED
    assert prefect_server.api_url in result.message


def test_damaged_prefect_database_fails(workspace):
    (workspace.get_state_directory("prefect") / "prefect.db").write_text("damaged" * 100)
    with pytest.raises(PlantlabError, match="delete it"):
        run_check(check_prefect, workspace)


def test_node_reports_each_of_its_faults(workspace, tmp_path):
    versions = get_package_versions() | {"torch": "1.0"}
    with open_store_probe(workspace) as verify_store:
        shutil.move(workspace.root, tmp_path / "elsewhere")
        result = inspect_node(NodeExpectation(versions, gpu_count=99, verify_store=verify_store))
        shutil.move(tmp_path / "elsewhere", workspace.root)

    assert result.status is Status.FAILED
    for expected_text in ("(driver: 1.0)", "declares 99 GPU", "dvc remote add"):
        assert expected_text in result.message


def test_ray_node_is_inspected(ray_cluster, workspace):
    from tasks.diagnostics.ray_checks import inspect_nodes

    with open_store_probe(workspace) as verify_store:
        (result,) = inspect_nodes(verify_store, timeout_seconds=240)

    assert result.status is not Status.FAILED
    assert "reads and writes the dataset store" in result.message
    assert list(workspace.root.glob(".plantlab/doctor-*")) == []
