"""One flow run against the server that a command starts when no other is configured."""

import io
import logging
import os
import sqlite3
from contextlib import chdir, closing, redirect_stderr
from dataclasses import dataclass

import httpx
import psutil
import pytest
from prefect import flow, task

from tasks.common.events import emit_event
from tasks.common.retry_queue import RetryQueue
from tasks.common.workspace import Workspace
from tasks.services.prefect_server import prepare_prefect_server
from tests.support.process_utils import filter_by_command_line

logger = logging.getLogger("tasks.example")
EXPECTED_MESSAGES = [("in flow  [0m", 20), ("in task", 30), ("in thread", 20)]


@task
def log_and_emit_event():
    logger.warning("in task")
    with closing(RetryQueue()) as queue:
        queue.put("log", lambda: logger.info("in thread"))
        queue.wait_until_empty(60)
    emit_event("example", "leaves", {})


@flow
def run_example_flow():
    logger.info("in flow %s", "\x1b[0m")
    log_and_emit_event()


@dataclass(frozen=True)
class Observations:
    workspace: Workspace
    stderr: str
    unauthenticated_status: int
    server_processes: list[psutil.Process]
    is_environment_restored: bool

    def query_database(self, sql):
        database_path = self.workspace.get_state_directory("prefect") / "prefect.db"
        with closing(sqlite3.connect(database_path)) as connection:
            return connection.execute(sql).fetchall()


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    workspace = Workspace.create(tmp_path_factory.mktemp("leaves"))
    staging_directory = workspace.get_state_directory("prefect") / "staging"
    staging_directory.mkdir()
    (staging_directory / "prefect.db").write_text("left by a kill during the first migration")
    original_environment = dict(os.environ)
    with (
        chdir(workspace.root),
        redirect_stderr(io.StringIO()) as stderr,
        prepare_prefect_server(workspace) as server,
    ):
        server.wait_until_ready()
        processes = filter_by_command_line(psutil.Process().children(), "temporary_server")
        response = httpx.post(f"{server.api_url}/flows/filter", trust_env=False, timeout=60)
        run_example_flow()
    is_restored = os.environ == original_environment
    return Observations(workspace, stderr.getvalue(), response.status_code, processes, is_restored)


def test_server_requires_the_password(observations):
    assert observations.unauthenticated_status == 401


def test_server_exits_with_the_block(observations):
    (process,) = observations.server_processes
    assert not process.is_running()


def test_environment_is_restored(observations):
    assert observations.is_environment_restored


def test_runs_and_events_are_stored_before_shutdown(observations):
    assert observations.query_database("SELECT state_type FROM flow_run") == [("COMPLETED",)]
    assert observations.query_database("SELECT state_type FROM task_run") == [("COMPLETED",)]
    assert ("plantlab.example",) in observations.query_database("SELECT event FROM events")


def test_log_records_reach_the_run_log_once(observations):
    sql = "SELECT message, level FROM log WHERE message LIKE 'in %' ORDER BY timestamp"
    assert observations.query_database(sql) == EXPECTED_MESSAGES


def test_log_records_reach_stderr_once(observations):
    for message, _ in EXPECTED_MESSAGES:
        assert observations.stderr.count(message) == 1


def test_interrupted_first_migration_is_discarded(observations):
    assert not (observations.workspace.get_state_directory("prefect") / "staging").exists()
