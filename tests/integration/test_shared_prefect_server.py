"""Workspaces beside a team's deployments, on a real Prefect server that a profile selects."""

import asyncio
import os
from dataclasses import dataclass

import httpx
import pytest
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.runner import Runner
from prefect.server.events.schemas.automations import EventTrigger

from flows.deployments import register_deployments
from plantlab.cli import run_cli
from plantmodels.common.errors import PlantlabError
from tasks.common.events import IMAGES_ARRIVED_EVENT
from tasks.common.workspace import WORKSPACE_VARIABLE, Workspace
from tasks.services.deployment_names import FLOW_NAMES, DeploymentNames, create_scope
from tasks.services.prefect_credentials import read_auth_string
from tasks.services.prefect_server import prepare_prefect_server
from tasks.services.prefect_settings import override_prefect_settings
from tasks.services.temporary_server import TemporaryServer


@dataclass(frozen=True)
class TeamServer:
    api_url: str
    auth_string: str

    def read_objects(self, resource):
        auth = tuple(self.auth_string.split(":"))
        url = f"{self.api_url}/{resource}/filter"
        return httpx.post(url, auth=auth, trust_env=False, timeout=60).json()


@dataclass(frozen=True)
class Registration:
    """The team's deployments before two clones registered theirs. Only one is still running."""

    team_deployments: list[dict]
    running_names: DeploymentNames
    stopped_names: DeploymentNames


@pytest.fixture(scope="module")
def team_server(tmp_path_factory, prefect_server):
    """A server with a password, which belongs to none of the workspaces under test."""
    server_workspace = Workspace.create(tmp_path_factory.mktemp("team"))
    prefect_server.install_schema(server_workspace.root)
    server = TemporaryServer(server_workspace)
    try:
        server.wait_until_ready()
        yield TeamServer(server.api_url, read_auth_string(server_workspace))
    finally:
        server.stop()


def create_clone(directory, schedule):
    workspace = Workspace.create(directory / "leaves")
    params_text = workspace.params_path.read_text()
    workspace.params_path.write_text(params_text.replace("0 * * * *", schedule))
    return workspace, DeploymentNames(create_scope(workspace, "leaves"))


def create_team_deployments():
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="team", type="process"))
        for name in FLOW_NAMES:
            flow_id = client.create_flow_from_name(name)
            client.create_deployment(flow_id, name, work_pool_name="team")


@pytest.fixture(scope="module")
def registration(team_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clones")
    running_workspace, running_names = create_clone(directory / "running", "1 * * * *")
    stopped_workspace, stopped_names = create_clone(directory / "stopped", "2 * * * *")

    async def start_both_and_stop_one():
        await register_deployments(Runner(), running_workspace, running_names)
        async with Runner() as runner:
            await register_deployments(runner, stopped_workspace, stopped_names)

    variables = {
        "PREFECT_HOME": str(directory),
        "PREFECT_API_URL": team_server.api_url,
        "PREFECT_API_AUTH_STRING": team_server.auth_string,
    }
    with override_prefect_settings(variables):
        create_team_deployments()
        team_deployments = team_server.read_objects("deployments")
        asyncio.run(start_both_and_stop_one())
    return Registration(team_deployments, running_names, stopped_names)


def test_team_deployments_are_unchanged(team_server, registration):
    deployments = team_server.read_objects("deployments")
    actual = [deployment for deployment in deployments if deployment["name"] in FLOW_NAMES]
    assert actual == registration.team_deployments


def test_stopping_a_clone_pauses_only_its_deployments(team_server, registration):
    deployments = team_server.read_objects("deployments")
    paused_names = [deployment["name"] for deployment in deployments if deployment["paused"]]
    assert paused_names == [registration.stopped_names.scope] * len(FLOW_NAMES)


def test_each_clone_keeps_its_schedule(team_server, registration):
    cron_by_deployment = {
        deployment["name"]: schedule["schedule"]["cron"]
        for deployment in team_server.read_objects("deployments")
        for schedule in deployment["schedules"]
    }
    assert cron_by_deployment == {
        registration.running_names.scope: "1 * * * *",
        registration.stopped_names.scope: "2 * * * *",
    }


def test_each_event_matches_exactly_one_trigger(team_server, registration):
    automations = team_server.read_objects("automations")
    team_trigger = EventTrigger(expect={IMAGES_ARRIVED_EVENT}, posture="Reactive")
    triggers = [team_trigger, *(EventTrigger(**entry["trigger"]) for entry in automations)]
    for event in (
        registration.running_names.trigger_event,
        registration.stopped_names.trigger_event,
        IMAGES_ARRIVED_EVENT,
    ):
        assert sum(trigger.expects(event) for trigger in triggers) == 1


def test_profile_credentials_are_used(team_server, prefect_profile, tmp_path):
    prefect_profile(
        PREFECT_API_URL=team_server.api_url, PREFECT_API_AUTH_STRING=team_server.auth_string
    )
    workspace = Workspace.create(tmp_path / "leaves")
    with prepare_prefect_server(workspace), get_client(sync_client=True) as client:
        flow_id = client.create_flow_from_name("example")
    assert str(flow_id) in [flow["id"] for flow in team_server.read_objects("flows")]


def test_rejected_credentials_stop_the_command(team_server, prefect_profile, tmp_path):
    prefect_profile(PREFECT_API_URL=team_server.api_url, PREFECT_API_KEY="expired")
    workspace = Workspace.create(tmp_path / "leaves")
    with pytest.raises(PlantlabError, match="HTTP 401"), prepare_prefect_server(workspace):
        pytest.fail("the block must not run")


def test_status_prints_the_configured_server(team_server, prefect_profile, tmp_path, capsys):
    prefect_profile(PREFECT_API_URL=team_server.api_url)
    os.environ[WORKSPACE_VARIABLE] = str(Workspace.create(tmp_path / "leaves").root)
    assert run_cli(["status"]) == 0
    assert team_server.api_url in capsys.readouterr().out
