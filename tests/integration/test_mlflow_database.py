"""Schema migrations of the workspace's MLflow database, and databases that a team shares."""

import multiprocessing
import os
import runpy
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import alembic.command
import pytest
import sqlalchemy
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base as InitialBase

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import SAVED_MODEL_PATH, ModelRegistry
from tasks.services import mlflow_schema, mlflow_store
from tasks.services.mlflow_artifacts import resolve_shared_root
from tasks.services.mlflow_schema import list_revisions, read_revision
from tasks.tracking.tracker import ExperimentTracker, create_mlflow_client
from tests.support.compose_files import INFRA_DIRECTORY
from tests.support.mlflow_workspace import create_mlflow_workspace
from tests.support.s3_server import BUCKET

OLD_REVISION = "dc11669786a5"  # five migrations before MLflow 3.19's
COPIED_TABLES = (
    "experiments",
    "runs",
    "tags",
    "registered_models",
    "model_versions",
    "registered_model_aliases",
)


def register_champion(tracker):
    run_id = tracker.create_run("run", {})
    tracker.client.log_text(run_id, "weights", f"model/{SAVED_MODEL_PATH}/file")
    tracker.client.create_registered_model("leaves")
    source = f"{tracker.client.get_run(run_id).info.artifact_uri}/model"
    tracker.client.create_model_version("leaves", source, run_id)
    tracker.client.set_registered_model_alias("leaves", "champion", "1")


def read_champion(workspace):
    registry = ModelRegistry(create_mlflow_client(workspace), "leaves")
    directory = registry.download_model(
        registry.resolve_version("champion"), workspace.root / "download"
    )
    return (directory / "file").read_text()


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def dump_database(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


@pytest.fixture(scope="module")
def template(workspace_factory, tmp_path_factory):
    """A workspace with a champion, and beside it `old.db`: the same rows in an older schema."""
    workspace = create_mlflow_workspace(workspace_factory, tmp_path_factory.mktemp("template"))
    register_champion(ExperimentTracker(workspace, "leaves"))
    old_path = workspace.root / "old.db"
    InitialBase.metadata.create_all(sqlalchemy.create_engine(f"sqlite:///{old_path}"))
    alembic.command.upgrade(_get_alembic_config(f"sqlite:///{old_path}"), OLD_REVISION)
    with closing(sqlite3.connect(old_path)) as database, database:
        database.execute("ATTACH ? AS new", [str(mlflow_store.get_database_path(workspace))])
        for table in COPIED_TABLES:
            columns = ", ".join(row[1] for row in database.execute(f"PRAGMA table_info({table})"))
            database.execute(f"INSERT INTO {table} ({columns}) SELECT {columns} FROM new.{table}")
    return workspace


@pytest.fixture
def workspace(template, tmp_path):
    return Workspace(shutil.copytree(template.root, tmp_path / "workspace"))


@pytest.fixture
def old_database(workspace):
    return (workspace.root / "old.db").replace(mlflow_store.get_database_path(workspace))


def test_concurrent_commands_migrate_once_and_keep_a_backup(workspace, old_database):
    expected_backup = dump_database(old_database)
    with closing(sqlite3.connect(old_database)) as server_connection:
        server_connection.execute("SELECT * FROM runs").fetchall()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(mlflow_store.prepare_database, [workspace] * 3))
        with server_connection:
            server_connection.execute("UPDATE registered_models SET description = 'later'")

    assert read_revision(f"sqlite:///{old_database}") == list_revisions()[0]
    assert read_champion(workspace) == "weights"
    assert create_mlflow_client(workspace).get_registered_model("leaves").description == "later"
    (backup_path,) = old_database.with_name("backups").iterdir()
    assert dump_database(backup_path) == expected_backup


def run_team_server(database_path):
    """Run infra/mlflow_server.py, and return the arguments that it gives to MLflow's CLI."""
    arguments = [
        "mlflow_server.py",
        "--workers=1",
        f"--backend-store-uri=sqlite:///{database_path}",
    ]
    with patch("sys.argv", arguments), patch("mlflow.cli.cli.main") as run_cli:
        runpy.run_path(str(INFRA_DIRECTORY / arguments[0]), run_name="__main__")
    return run_cli.call_args.args[0]


def test_team_server_migrates_its_database_before_it_starts(workspace, old_database):
    uri = f"sqlite:///{old_database}"
    assert run_team_server(old_database) == ["server", "--workers=1", f"--backend-store-uri={uri}"]
    assert read_revision(uri) == list_revisions()[0]
    assert read_champion(workspace) == "weights"


def test_team_server_refuses_a_newer_schema(old_database):
    execute_sql(old_database, "UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(SystemExit, match="schema future, which is newer"):
        run_team_server(old_database)


def test_write_during_migration_is_blocked_not_lost(workspace, old_database, monkeypatch):
    upgrade = alembic.command.upgrade

    def write_then_upgrade(*arguments):
        with (
            closing(sqlite3.connect(old_database, timeout=0)) as server_connection,
            pytest.raises(sqlite3.OperationalError, match="locked"),
        ):
            server_connection.execute("DELETE FROM tags")
        upgrade(*arguments)

    monkeypatch.setattr(alembic.command, "upgrade", write_then_upgrade)
    assert read_champion(workspace) == "weights"


def test_kill_during_migration_leaves_the_old_database(workspace, old_database):
    def migrate_until_killed():
        @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
        def kill_after_first_table(connection, cursor, statement, *_):
            if "CREATE TABLE" in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        mlflow_schema.migrate_database(old_database)

    expected = dump_database(old_database)
    process = multiprocessing.get_context("fork").Process(target=migrate_until_killed)
    process.start()
    process.join()

    assert process.exitcode == -signal.SIGKILL
    assert dump_database(old_database) == expected
    assert read_champion(workspace) == "weights"
    assert not old_database.with_name("migration").exists()


def test_failed_migration_changes_nothing(workspace, old_database):
    execute_sql(old_database, "CREATE TABLE scorer_tags (unexpected)")
    expected = dump_database(old_database)
    with pytest.raises(PlantlabError, match=r"already exists.*unchanged"):
        create_mlflow_client(workspace)
    assert dump_database(old_database) == expected


def test_missing_database_is_created_with_the_current_schema(tmp_path):
    uri = mlflow_store.prepare_database(Workspace.create(tmp_path))
    assert read_revision(uri) == list_revisions()[0]


def test_moved_workspace_uses_its_new_artifact_directory(workspace, tmp_path):
    ExperimentTracker(workspace, "leaves")  # records the original location
    new_root = workspace.root.rename(tmp_path / "l'autre 100%")

    tracker = ExperimentTracker(Workspace(new_root), "leaves")
    tracker.client.log_text(tracker.create_run("later", {}), "text", "file")

    assert not workspace.root.exists()
    assert read_champion(Workspace(new_root)) == "weights"
    model_uri = tracker.client.get_model_version_download_uri("leaves", "1")
    assert model_uri.startswith(new_root.as_uri())


def test_newer_database_is_refused(workspace):
    path = mlflow_store.get_database_path(workspace)
    execute_sql(path, "UPDATE alembic_version SET version_num = 'ffff00000000'")
    with pytest.raises(PlantlabError, match=r"ffff00000000, which is newer.*upgrade mlflow"):
        create_mlflow_client(workspace)


def test_corrupt_database_is_refused(workspace):
    mlflow_store.get_database_path(workspace).write_text("not a database" * 100)
    with pytest.raises(PlantlabError, match="file is not a database"):
        create_mlflow_client(workspace)


@pytest.mark.parametrize("variable", ["MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"])
def test_external_database_is_never_migrated(workspace, monkeypatch, variable):
    path = workspace.root / "old.db"
    expected = dump_database(path)
    monkeypatch.setenv(variable, f"sqlite:///{path}")
    with pytest.raises(PlantlabError, match=f"{OLD_REVISION}.*mlflow db upgrade"):
        create_mlflow_client(workspace)
    assert dump_database(path) == expected


def test_workspace_database_is_migrated_when_the_variable_names_it(
    workspace, old_database, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{old_database}")
    assert read_champion(workspace) == "weights"


@pytest.fixture
def shared_database(workspace, tmp_path, monkeypatch):
    """A shared database whose champion's files are inside `workspace`."""
    uri = mlflow_store.prepare_database(workspace)
    (tmp_path / "team").mkdir()
    path = Path(shutil.copy(uri.removeprefix("sqlite:///"), tmp_path / "team"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{path}")
    return path


def test_new_experiment_keeps_models_beside_the_shared_database(
    workspace, shared_database, tmp_path
):
    tracker = ExperimentTracker(workspace, "new")
    tracker.client.delete_registered_model("leaves")
    register_champion(tracker)
    shutil.rmtree(workspace.root)
    assert read_champion(Workspace.create(tmp_path / "colleague")) == "weights"


@pytest.mark.parametrize("use_s3", [False, True])
def test_models_inside_a_workspace_are_copied_to_the_shared_root(
    workspace, shared_database, tmp_path, monkeypatch, request, use_s3
):
    expected_root = shared_database.with_name("artifacts").as_uri()
    if use_s3:
        request.getfixturevalue("s3_client")
        expected_root = f"s3://{BUCKET}/team-artifacts"
        monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", expected_root)
    colleague = Workspace.create(tmp_path / "colleague")
    hidden_path = workspace.root.rename(tmp_path / "unreachable")
    with pytest.raises(PlantlabError, match="this machine cannot read"):
        read_champion(colleague)
    tracker = ExperimentTracker(colleague, "leaves")
    new_run = tracker.client.get_run(tracker.create_run("run", {}))
    assert new_run.info.artifact_uri.startswith(expected_root)

    hidden_path.rename(workspace.root)
    ExperimentTracker(workspace, "leaves")
    shutil.rmtree(workspace.root)

    assert read_champion(colleague) == "weights"
    assert tracker.client.get_model_version_download_uri("leaves", "1").startswith(expected_root)


def test_unmounted_artifact_root_is_refused(workspace, shared_database, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "unmounted" / "models"))
    with pytest.raises(PlantlabError, match="missing or read-only"):
        ExperimentTracker(workspace, "new")
    assert not (tmp_path / "unmounted").exists()


def test_database_server_needs_an_artifact_root():
    with pytest.raises(PlantlabError, match=r"team:\*\*\*@.*MLFLOW_DEFAULT_ARTIFACT_ROOT") as error:
        resolve_shared_root("postgresql://team:secret@127.0.0.1/mlflow?password=secret")
    assert "secret" not in str(error.value)
