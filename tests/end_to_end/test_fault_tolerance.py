"""The deployments of `plantlab up`, and one sweep among them that completes despite four faults.

Each step is a fixture that continues from the previous one and returns what it observed. The
tests assert only on these observations, so they pass in any order and on their own.
"""

import json
import os
import re
import resource
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest
from mlflow.exceptions import MlflowException

from tests.support.flow_state import (
    count_epochs,
    get_metric_curve,
    get_state_name,
    list_flow_directories,
    load_run_states,
)
from tests.support.process_utils import (
    filter_by_command_line,
    get_listening_addresses,
    get_process_tree,
    wait_for_exit,
)
from tests.support.waiting import wait_until
from tests.support.workspace_factory import ONE_RAY_CPU

EPOCH_COUNT = 12
# The second trial cannot learn, so it is pruned. The third is interrupted after its first epoch.
SWEEP_OVERRIDES = [
    "sweep.networks=[pltransformer]",
    "sweep.trials=3",
    "sweep.finalists=1",
    "sweep.seeds=[1]",
    "sweep.trial_share=1",
    f"train.epochs={EPOCH_COUNT}",
    "train.passes=0.4",
    "search.pltransformer.dilations=null",
    "search.pltransformer.lr=[1.0e-9, 2.0e-9]",
]
FINALIST = "pltransformer-1-finalist"
TRIAL_PROCESS_TITLE = "ray::ImplicitFunc"
ACTOR_PROCESS_TITLE = "ray::WorkerActor"
SCHEDULED_HOUR = (datetime.now(UTC).hour + 12) % 24  # so that no scheduled run starts in a test
RESUME_ARGUMENTS = ("sweep", "--resume")
# Without PREFECT_API_URL, commands use the workspace's own server.
WORKSPACE_VARIABLES = {"PREFECT_API_URL": None, **ONE_RAY_CPU}


def list_service_processes(workspace):
    """Return the services that `plantlab up` has recorded, and their descendants."""
    services = json.loads((workspace.root / ".plantlab/services/processes.json").read_text())
    return [process for entry in services.values() for process in get_process_tree(entry["pid"])]


def parse_epoch_numbers(log):
    """Return the finalist's epochs that `log` reports, in order."""
    return [int(epoch) for epoch in re.findall(rf"seed 1: epoch (\d+)/{EPOCH_COUNT}", log)]


def has_champion(workspace):
    try:
        return "champion" in workspace.get_aliases()
    except MlflowException:  # no model is registered yet
        return False


@pytest.fixture(scope="module")
def services(workspace_factory, fork_variables):
    workspace = workspace_factory.create_empty()
    workspace_factory.install_mlflow_schema(workspace.root)
    workspace_factory.prefect_server.install_schema(workspace.root)
    workspace.variables |= WORKSPACE_VARIABLES
    workspace.update_params({"retrain.schedule": f"0 {SCHEDULED_HOUR} * * *"})
    output = workspace.run("up", **fork_variables).stdout
    try:
        mlflow_url, prefect_url = re.findall(r"http://127\.0\.0\.1:\d+", output)
        credentials = tuple((workspace.root / ".plantlab/prefect/password").read_text().split(":"))
        api_url = f"{prefect_url}/api"
        page_headers = {"Origin": "https://example.org", "Access-Control-Request-Method": "POST"}
        with (
            httpx.Client(base_url=api_url, trust_env=False, headers=page_headers) as page_client,
            httpx.Client(base_url=api_url, trust_env=False, auth=credentials, timeout=60) as client,
        ):
            yield SimpleNamespace(
                deployments={
                    name: client.get(f"/deployments/name/{name}/{name}").raise_for_status().json()
                    for name in ("sweep", "study", "retrain")
                },
                workspace=workspace,
                output=output,
                repeated_output=workspace.run("up").stdout,
                mlflow_url=mlflow_url,
                prefect_client=client,
                page_response=page_client.post("/flow_runs/"),
                preflight_response=page_client.options("/flow_runs/"),
            )
    finally:
        workspace.run("down")


def test_up_changes_nothing_when_the_services_are_running(services):
    assert services.repeated_output == services.output


def test_web_page_cannot_start_a_flow(services):
    assert services.page_response.status_code == 401
    assert "access-control-allow-origin" not in services.preflight_response.headers


def test_study_deployment_takes_the_name_of_a_study(services):
    assert services.deployments["study"]["parameter_openapi_schema"]["required"] == ["name"]


@pytest.fixture(scope="module")
def polls(services):
    """The retraining deployment's runs and events, after an event has triggered it once."""
    client = services.prefect_client

    def list_flow_runs(state_type):
        flow_runs = client.post("/flow_runs/filter").json()
        return [run for run in flow_runs if run["state_type"] == state_type]

    def list_events():
        query = {"filter": {"event": {"prefix": ["plantlab.retrain."]}}}
        return client.post("/events/filter", json=query).json()["events"]

    services.workspace.run_subprocess(
        "prefect", "event", "emit", "plantlab.photos.arrived", "-r", "prefect.resource.id=camera"
    )
    return SimpleNamespace(
        completed_runs=wait_until(lambda: list_flow_runs("COMPLETED"), interval_seconds=2),
        scheduled_runs=wait_until(lambda: list_flow_runs("SCHEDULED"), interval_seconds=2),
        events=wait_until(list_events, interval_seconds=1),
    )


def test_retraining_deployment_is_scheduled(services, polls):
    for run in polls.scheduled_runs:
        assert run["deployment_id"] == services.deployments["retrain"]["id"]
        assert datetime.fromisoformat(run["expected_start_time"]).hour == SCHEDULED_HOUR


def test_event_starts_the_retraining_deployment(services, polls):
    (run,) = polls.completed_runs

    assert run["deployment_id"] == services.deployments["retrain"]["id"]
    assert not run["auto_scheduled"]


def test_poll_emits_its_outcome(polls):
    assert [event["event"] for event in polls.events] == ["plantlab.retrain.nothing-new"]


@pytest.fixture(scope="module")
def watcher(services, polls, sample_directory):
    """The command that `up` printed, which starts the sweep and watches it."""
    (command,) = [line for line in services.output.splitlines() if "run sweep/sweep" in line]
    overrides = json.dumps(SWEEP_OVERRIDES)
    parameters = {"data": sample_directory, "budget": "2h", "overrides": overrides}
    options = shlex.join(f"--param={name}={value}" for name, value in parameters.items())
    with services.workspace.start_process("bash", "-c", f"{command} {options}") as process:
        yield process


@pytest.fixture(scope="module")
def cancelled(services, watcher):
    """The sweep is cancelled in its third trial."""
    workspace = services.workspace
    client = services.prefect_client
    wait_until(
        lambda: count_epochs(workspace.root, "pltransformer-1"),
        timeout_seconds=600,
        describe_failure=(workspace.root / ".plantlab/logs/runner.log").read_text,
    )
    service_processes = list_service_processes(workspace)
    listening_addresses = get_listening_addresses(service_processes)
    driver = filter_by_command_line(service_processes, "gcs_server --")[0].parent()
    (parent_run,) = workspace.search_runs("tags.stage = 'sweep'")
    flow_run_path = f"/flow_runs/{parent_run.data.tags['prefect_flow_run']}"
    wait_until(lambda: count_epochs(workspace.root, "pltransformer-3"), interval_seconds=0.02)
    driver_tree = get_process_tree(driver.pid)
    workers = filter_by_command_line(driver_tree, TRIAL_PROCESS_TITLE)
    for worker in workers:
        worker.suspend()  # or the trial could end before the runner sees the cancellation

    client.post(f"{flow_run_path}/set_state", json={"state": {"type": "CANCELLING"}})

    wait_until(lambda: client.get(flow_run_path).json()["state_type"] == "CANCELLED", 120, 1)
    checkpoint_paths = workspace.root.glob(".plantlab/flows/*/checkpoints/*")
    return SimpleNamespace(
        listening_addresses=listening_addresses,
        workers=workers,
        leaked_processes=wait_for_exit(driver_tree, timeout_seconds=15),
        run_states=load_run_states(workspace.root),
        cancelled_runs=workspace.search_runs("tags.outcome = 'cancelled'"),
        checkpoint_names=[path.stem for path in checkpoint_paths],
        runner_log=workspace.run("logs").stdout,
    )


def test_watcher_and_runner_log_show_each_ended_trial(watcher, cancelled):
    watcher.wait(timeout=60)
    for log in (watcher.read_log(), cancelled.runner_log):
        assert re.findall(r"pltransformer #(\d) \(lr=", log) == ["1", "2"]


def test_services_and_ray_listen_only_on_loopback(cancelled):
    assert cancelled.listening_addresses == {"127.0.0.1"}


def test_cancellation_leaves_no_process(cancelled):
    assert len(cancelled.workers) == 1
    assert cancelled.leaked_processes == []


def test_cancellation_ends_the_running_trial_and_its_parent(cancelled):
    assert sorted(run.data.tags["stage"] for run in cancelled.cancelled_runs) == ["search", "sweep"]


def test_cancelled_sweep_has_stored_the_outcome_of_each_trial(cancelled):
    assert {name: state["outcome"] for name, state in cancelled.run_states.items()} == {
        "pltransformer-1": "completed",
        "pltransformer-2": "pruned",
        "pltransformer-3": "running",
    }


def test_only_the_running_trial_has_a_checkpoint(cancelled):
    assert cancelled.checkpoint_names == [cancelled.run_states["pltransformer-3"]["file_stem"]]


@pytest.fixture(scope="module")
def interrupted_sweep(services, cancelled, workspace_factory):
    """A copy of the workspace as the cancellation left it."""
    return workspace_factory.copy_workspace(services.workspace)


def test_resume_without_an_interrupted_sweep_is_rejected(empty_workspace):
    assert "--resume" in empty_workspace.run(*RESUME_ARGUMENTS, expect_failure=True).stderr


def test_resume_with_another_hyperparameter_is_rejected(interrupted_sweep):
    result = interrupted_sweep.run(*RESUME_ARGUMENTS, "--set=train.epochs=4", expect_failure=True)

    assert re.search(rf"epochs\D+{EPOCH_COUNT}\D+4\b", result.stderr)


def test_resume_with_another_data_source_is_rejected(interrupted_sweep, tmp_path):
    result = interrupted_sweep.run(*RESUME_ARGUMENTS, "--data", tmp_path, expect_failure=True)

    assert "interrupted sweep" in result.stderr
    assert str(tmp_path) in result.stderr


@pytest.fixture(scope="module")
def changed_dataset(services, interrupted_sweep):
    """A resume after a dataset change, followed by the remedy that its error message gives."""
    workspace = services.workspace
    original_version = workspace.read_table("data", "versions")[-1]["version"]
    workspace.run("data", "relabel", "--class", "synthetic_healthy", "--domain", "field")
    result = workspace.run(*RESUME_ARGUMENTS, expect_failure=True)
    workspace.run("data", "checkout", original_version)
    return SimpleNamespace(original_version=original_version, result=result)


def test_resume_on_another_dataset_version_is_rejected(changed_dataset):
    remedy = f"`plantlab data checkout {changed_dataset.original_version}`"

    assert remedy in changed_dataset.result.stderr


@pytest.fixture(scope="module")
def worker_faults(services, changed_dataset, ray_cluster):
    """The finalist's worker is killed. Its replacement then cannot write, as on a full disk."""
    workspace = services.workspace
    has_sweep_ended = threading.Event()

    def get_worker_after_epoch(epoch):
        wait_until(
            lambda: has_sweep_ended.is_set() or count_epochs(workspace.root, FINALIST) >= epoch,
            timeout_seconds=600,
            interval_seconds=0.02,
        )
        (worker,) = filter_by_command_line(get_process_tree(os.getpid()), ACTOR_PROCESS_TITLE)
        return worker

    def inject_faults():
        killed_worker = get_worker_after_epoch(2)
        killed_worker.kill()
        # The killed worker's last epoch may still be on its way to the driver.
        replacement_worker = get_worker_after_epoch(count_epochs(workspace.root, FINALIST) + 2)
        replacement_worker.rlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return {killed_worker.pid, replacement_worker.pid}

    with ThreadPoolExecutor(1) as pool:
        injection = pool.submit(inject_faults)
        try:
            result = workspace.run(*RESUME_ARGUMENTS, expect_failure=True)
        finally:
            has_sweep_ended.set()
    assert not injection.exception(), result.stderr
    return SimpleNamespace(
        worker_pids=injection.result(),
        returncode=result.returncode,
        log=result.stderr,
        running_runs=workspace.search_runs("status = 'RUNNING'"),
        epoch_count=count_epochs(workspace.root, FINALIST),
    )


def test_run_continues_from_its_checkpoint_when_its_worker_is_killed(worker_faults):
    epochs = parse_epoch_numbers(worker_faults.log)

    assert len(worker_faults.worker_pids) == 2
    assert len(epochs) > 2
    assert epochs == sorted(set(epochs))


def test_full_disk_stops_the_sweep_with_a_remedy(worker_faults):
    assert worker_faults.returncode == 1
    assert "disk is full" in worker_faults.log
    assert "--resume" in worker_faults.log
    assert "Traceback" not in worker_faults.log


def test_full_disk_leaves_no_run_running(worker_faults):
    assert worker_faults.running_runs == []


@pytest.fixture(scope="module")
def killed_promotion(services, worker_faults, sample_directory, fork_variables):
    workspace = services.workspace
    with workspace.start_process("plantlab", *RESUME_ARGUMENTS, **fork_variables) as driver:
        driver.wait_until(lambda: count_epochs(workspace.root, FINALIST) == EPOCH_COUNT, 600)
        driver.wait_until(lambda: has_champion(workspace), interval_seconds=0.2)
        driver_tree = get_process_tree(driver.pid)
        driver.kill()
        leaked_processes = wait_for_exit(driver_tree, timeout_seconds=15)
    return SimpleNamespace(
        log=driver.read_log(),
        leaked_processes=leaked_processes,
        predictions=workspace.read_table("predict", min(sample_directory.glob("*/*"))),
    )


def test_run_continues_from_its_checkpoint_after_a_full_disk(worker_faults, killed_promotion):
    assert parse_epoch_numbers(killed_promotion.log)[0] == worker_faults.epoch_count + 1


def test_killed_driver_leaves_no_process(killed_promotion):
    assert killed_promotion.leaked_processes == []


def test_kill_during_promotion_leaves_a_champion_that_loads(killed_promotion):
    (prediction,) = killed_promotion.predictions

    assert prediction["label"].startswith("synthetic_")


@pytest.fixture(scope="module")
def completed(services, killed_promotion):
    workspace = services.workspace
    result = workspace.run(*RESUME_ARGUMENTS)
    child_runs = workspace.search_runs("tags.stage != 'sweep'")
    return SimpleNamespace(
        workspace=workspace,
        result=result,
        child_runs={get_state_name(run): run for run in child_runs},
        artifacts=services.prefect_client.post("/artifacts/filter").json(),
        flow_runs=services.prefect_client.post("/flow_runs/filter").json(),
    )


def test_last_resume_trains_nothing(completed):
    assert not re.search(r"epoch \d", completed.result.stderr)


def test_resumed_sweep_registers_one_champion(completed):
    assert completed.workspace.get_aliases() == {"champion": 1, "best-pltransformer": 1}
    assert len(completed.workspace.mlflow_client.search_model_versions()) == 1


def test_resumed_sweep_has_one_mlflow_run_for_each_training_run(completed):
    (parent_run,) = completed.workspace.search_runs("tags.stage = 'sweep'")
    outcomes = {name: run.data.tags["outcome"] for name, run in completed.child_runs.items()}

    assert parent_run.info.status == "FINISHED"
    assert len(completed.workspace.search_runs()) == 5
    assert outcomes["pltransformer-1"] == "completed"
    assert outcomes["pltransformer-2"] == "pruned"
    assert outcomes[FINALIST] == "completed"
    assert completed.workspace.search_runs("status = 'RUNNING'") == []


def test_resumed_sweep_logs_each_epoch_once(completed):
    for run in completed.child_runs.values():
        curve = get_metric_curve(completed.workspace.mlflow_client, run.info.run_id)
        assert [step for step, _ in curve] == list(range(1, len(curve) + 1))


def test_resumed_sweep_keeps_the_metrics_from_before_the_cancellation(completed, cancelled):
    for name, state in cancelled.run_states.items():
        expected_curve = [(epoch["epoch"], epoch["val_loss"]) for epoch in state["history"]]
        run_id = completed.child_runs[name].info.run_id
        curve = get_metric_curve(completed.workspace.mlflow_client, run_id)
        if state["outcome"] == "running":
            curve = curve[: len(expected_curve)]
        assert curve == expected_curve


def test_resumed_sweep_leaves_nothing_to_resume(completed):
    assert list_flow_directories(completed.workspace.root) == []


def test_prefect_leaderboard_links_to_the_mlflow_server(services, completed):
    (leaderboard,) = [entry for entry in completed.artifacts if entry["key"] == "leaderboard"]
    run_id = completed.child_runs[FINALIST].info.run_id

    assert f"{services.mlflow_url}/#/experiments/1/runs/{run_id}" in leaderboard["data"]


def test_prefect_records_how_each_attempt_ended(services, completed):
    sweep_flow_id = services.deployments["sweep"]["flow_id"]
    attempts = [run for run in completed.flow_runs if run["flow_id"] == sweep_flow_id]
    attempts.sort(key=lambda run: run["created"])

    states = [run["state_type"] for run in attempts]
    assert states == ["CANCELLED", "FAILED", "CRASHED", "COMPLETED"]


def test_down_stops_every_service(services, completed):
    workspace = services.workspace
    service_processes = list_service_processes(workspace)

    workspace.run("down")

    assert wait_for_exit(service_processes, timeout_seconds=0) == []
    assert not (workspace.root / "prefect.toml").exists()
    assert "not running" in workspace.run("status").stdout
