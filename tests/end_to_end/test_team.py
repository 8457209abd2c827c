"""One sweep through the team stack, on a Ray cluster whose nodes share no disk.

The sweep runs data-parallel trials on two nodes, and survives the loss of a node and an outage of
MLflow and S3. The tests only read its outcome.
"""

import itertools
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import boto3
import httpx
import pytest
from mlflow import MlflowClient
from safetensors import safe_open

from tests.support.flow_state import count_epochs, get_metric_curve, get_state_name, load_run_states
from tests.support.prefect_server import find_free_port
from tests.support.process_utils import (
    filter_busy_ray_workers,
    filter_by_command_line,
    get_listening_addresses,
)
from tests.support.ray_nodes import run_multi_node_cluster
from tests.support.team_stack import run_team_stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EPOCH_COUNT = 9
SWEEP_OVERRIDES = [
    "sweep.networks=[pltransformer]",
    "sweep.trials=2",
    "sweep.trial_share=1",
    "sweep.finalists=1",
    "sweep.seeds=[1]",
    "sweep.gpus_per_trial=2",
    f"train.epochs={EPOCH_COUNT}",
    "train.passes=0.5",
    "search.pltransformer.dilations=null",
    "search.pltransformer.lr=[1.0e-9]",  # the second trial cannot learn, so it is pruned
]
FIRST_TRIAL = "pltransformer-1"
SECOND_TRIAL = "pltransformer-2"
FINALIST = "pltransformer-1-finalist"
MIN_OUTAGE_SECONDS = 60
BUCKET_NAME = "plantlab"
ARTIFACT_STORE_PREFIX = "dvc/plantlab/leaves/"
POLLS_PER_STATE_REQUEST = 10
ACTIVE_STATES = ("SCHEDULED", "PENDING", "RUNNING")


class TeamClient:
    """Authenticated clients of the stack's Prefect, MLflow and S3 servers."""

    def __init__(self, stack):
        self.stack = stack
        variables = stack.client_variables
        mlflow_host = urlsplit(variables["MLFLOW_TRACKING_URI"]).netloc
        mlflow_uri = f"http://plantlab:{variables['MLFLOW_TRACKING_PASSWORD']}@{mlflow_host}"
        self.mlflow = MlflowClient(mlflow_uri, mlflow_uri)
        self.prefect = httpx.Client(
            base_url=variables["PREFECT_API_URL"],
            auth=tuple(variables["PREFECT_API_AUTH_STRING"].split(":")),
            trust_env=False,
            timeout=60,
        )
        session = boto3.Session(variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"])
        self.s3 = session.client("s3", endpoint_url=variables["AWS_ENDPOINT_URL"])

    def start_deployment(self, flow_name, **parameters):
        """Create a run of `<flow_name>/<flow_name>`, and return its id."""
        deployment_id = self.prefect.get(f"/deployments/name/{flow_name}/{flow_name}").json()["id"]
        path = f"/deployments/{deployment_id}/create_flow_run"
        response = self.prefect.post(path, json={"parameters": parameters})
        return response.raise_for_status().json()["id"]

    def get_flow_run_state(self, flow_run_id):
        return self.prefect.get(f"/flow_runs/{flow_run_id}").json()["state_type"]

    def read_worker_log(self):
        return self.stack.read_log("worker")[-8000:]

    def wait_during_flow_run(self, flow_run_id, predicate):
        """Return the first truthy result of `predicate`, failing soon if the flow run ends."""

        poll_indices = itertools.count()

        def check_predicate():
            is_state_due = next(poll_indices) % POLLS_PER_STATE_REQUEST == 0
            has_ended = is_state_due and self.get_flow_run_state(flow_run_id) not in ACTIVE_STATES
            result = predicate()
            assert result or not has_ended, self.read_worker_log()
            return result

        return wait_until(
            check_predicate, interval_seconds=0.5, describe_failure=self.read_worker_log
        )

    def search_runs(self, filter_string=""):
        experiment_id = self.mlflow.get_experiment_by_name("leaves").experiment_id
        return list(self.mlflow.search_runs([experiment_id], filter_string))

    def list_keys(self, prefix):
        response = self.s3.list_objects_v2(Bucket=BUCKET_NAME, Prefix=prefix)
        return [entry["Key"] for entry in response.get("Contents", ())]


@dataclass
class SweepObservations:
    """What was observed while the sweep ran, and its child runs in MLflow by name."""

    worker_counts: dict | None = None
    listening_addresses: set | None = None
    shard_times_before_node_loss: dict | None = None
    surviving_node: str = ""
    first_epoch_before_node_loss: dict | None = None
    first_epoch_in_later_checkpoint: dict | None = None
    run_states_during_outage: dict | None = None
    child_runs: dict | None = None


@pytest.fixture(scope="module")
def ray_variables():
    return {
        "RAY_ADDRESS": f"127.0.0.1:{find_free_port()}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@pytest.fixture(scope="module")
def stack(ray_variables, fork_variables):
    variables_by_service = {"worker": ray_variables | fork_variables, "mlflow": fork_variables}
    with run_team_stack(variables_by_service) as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    return TeamClient(stack)


@pytest.fixture(scope="module")
def cluster(stack, ray_variables, tmp_path_factory):
    variables = {
        name: value
        for name, value in (stack.client_variables | ray_variables).items()
        if name.startswith(("AWS_", "RAY_AUTH_"))
    }
    port = int(ray_variables["RAY_ADDRESS"].rpartition(":")[2])
    directory = tmp_path_factory.mktemp("nodes")
    with run_multi_node_cluster(directory, port, variables, stack.workspace_root) as cluster:
        cluster.add_node("a")
        cluster.add_node("b")
        yield cluster


@pytest.fixture(scope="module")
def sweep(client, cluster, sample_directory, tmp_path_factory):
    observations = SweepObservations()
    flow_run_id = client.start_deployment(
        "sweep",
        data=str(sample_directory),
        preset="debug",
        budget="none",
        overrides=SWEEP_OVERRIDES,
    )
    replace_node(client, cluster, flow_run_id, observations, tmp_path_factory.mktemp("checkpoint"))
    interrupt_mlflow_and_s3(client, flow_run_id, observations)
    client.wait_during_flow_run(
        flow_run_id, lambda: client.get_flow_run_state(flow_run_id) == "COMPLETED"
    )
    (parent_run,) = client.search_runs(f"tags.prefect_flow_run = '{flow_run_id}'")
    child_runs = client.search_runs(f"tags.mlflow.parentRunId = '{parent_run.info.run_id}'")
    observations.child_runs = {get_state_name(run): run for run in child_runs}
    assert len(observations.child_runs) == len(child_runs)
    return observations


def replace_node(client, cluster, flow_run_id, observations, download_directory):
    """After the first checkpoint, replace the node of rank 1, and wait for the trial to resume."""
    workspace_root = client.stack.workspace_root
    (checkpoint_key,) = client.wait_during_flow_run(
        flow_run_id, lambda: client.list_keys(ARTIFACT_STORE_PREFIX)
    )
    processes = {name: cluster.get_node_processes(name) for name in "ab"}
    observations.listening_addresses = get_listening_addresses(processes["a"] + processes["b"])
    observations.worker_counts = {
        name: len(filter_busy_ray_workers(processes[name])) for name in "ab"
    }
    (tune_node,) = [
        name for name in "ab" if filter_by_command_line(processes[name], "ImplicitFunc")
    ]
    observations.surviving_node = tune_node
    observations.shard_times_before_node_loss = get_shard_times(cluster, tune_node)
    client.wait_during_flow_run(flow_run_id, lambda: count_epochs(workspace_root, FIRST_TRIAL))
    first_trial_history = load_run_states(workspace_root)[FIRST_TRIAL]["history"]
    observations.first_epoch_before_node_loss = first_trial_history[0]

    cluster.kill_node("b" if tune_node == "a" else "a")
    cluster.add_node("c")
    client.wait_during_flow_run(flow_run_id, lambda: get_shard_times(cluster, "c"))
    epoch_count = count_epochs(workspace_root, FIRST_TRIAL)
    client.wait_during_flow_run(
        flow_run_id, lambda: count_epochs(workspace_root, FIRST_TRIAL) > epoch_count + 1
    )
    checkpoint_path = download_directory / "checkpoint.safetensors"
    client.s3.download_file(BUCKET_NAME, checkpoint_key, checkpoint_path)
    with safe_open(checkpoint_path, "np") as checkpoint:
        checkpoint_history = json.loads(checkpoint.metadata()["history"])
    observations.first_epoch_in_later_checkpoint = checkpoint_history[0]


def interrupt_mlflow_and_s3(client, flow_run_id, observations):
    """Keep both down for the rest of the search, and until the finalist's last epoch."""
    stack = client.stack
    service_names = ("mlflow", "s3")
    for name in service_names:
        stack.kill_service(name)
    earliest_restart_time = time.monotonic() + MIN_OUTAGE_SECONDS
    client.wait_during_flow_run(
        flow_run_id, lambda: count_epochs(stack.workspace_root, FINALIST) >= EPOCH_COUNT - 1
    )
    observations.run_states_during_outage = load_run_states(stack.workspace_root)
    time.sleep(max(0, earliest_restart_time - time.monotonic()))
    with ThreadPoolExecutor() as pool:
        list(pool.map(stack.start_service, service_names))


def get_shard_times(cluster, node_name):
    shard_paths = cluster.get_cache_directory(node_name).glob("dataset/shards/*.zip")
    return {path: path.stat().st_mtime_ns for path in shard_paths}


@pytest.mark.parametrize(
    ("method", "url_variable", "path"),
    [
        ("POST", "PREFECT_API_URL", "/deployments/filter"),
        ("GET", "MLFLOW_TRACKING_URI", "/api/2.0/mlflow/registered-models/search"),
        ("GET", "AWS_ENDPOINT_URL", f"/{BUCKET_NAME}"),
    ],
)
def test_service_requires_a_password(stack, method, url_variable, path):
    url = stack.client_variables[url_variable] + path
    assert httpx.request(method, url, trust_env=False).status_code in (401, 403)


def test_worker_deploys_every_flow(client):
    deployments = client.prefect.post("/deployments/filter").json()
    assert {deployment["name"] for deployment in deployments} == {"sweep", "study", "retrain"}


def test_data_parallel_trial_has_one_rank_on_each_node(sweep):
    assert sweep.worker_counts == {"a": 1, "b": 1}


def test_ranks_listen_only_on_loopback(sweep):
    assert sweep.listening_addresses == {"127.0.0.1"}


def test_trial_resumes_from_its_checkpoint_after_node_loss(sweep):
    # A repeated epoch would have another throughput.
    expected_throughput = sweep.first_epoch_before_node_loss["photos_per_second"]
    assert sweep.first_epoch_in_later_checkpoint["photos_per_second"] == expected_throughput
    assert sweep.child_runs[FIRST_TRIAL].data.tags["outcome"] == "completed"


def test_node_downloads_each_shard_once(sweep, cluster):
    assert sweep.shard_times_before_node_loss
    assert get_shard_times(cluster, sweep.surviving_node) == sweep.shard_times_before_node_loss


def test_pruned_trial_frees_both_gpus_for_the_finalist(sweep):
    assert sweep.child_runs[SECOND_TRIAL].data.tags["outcome"] == "pruned"
    assert sweep.child_runs[FINALIST].info.status == "FINISHED"


def test_completed_sweep_frees_all_gpus(sweep, cluster):
    assert wait_until(lambda: cluster.count_free_gpus() == 2, timeout_seconds=15)


def test_no_metric_is_lost_in_an_outage(client, sweep):
    assert sweep.child_runs.keys() == sweep.run_states_during_outage.keys()
    for name, run in sweep.child_runs.items():
        history = sweep.run_states_during_outage[name]["history"]
        expected_curve = [(epoch["epoch"], epoch["val_loss"]) for epoch in history]
        assert get_metric_curve(client.mlflow, run.info.run_id)[: len(history)] == expected_curve
        assert "val_f1/synthetic_healthy" in run.data.metrics
    assert client.search_runs("status = 'RUNNING'") == []


def test_bucket_keeps_the_champion_and_no_checkpoint(client, sweep):
    champion = client.mlflow.get_model_version_by_alias("leaves", "champion")
    assert float(champion.tags["test_accuracy"]) > 0.5
    assert any(key.endswith("weights.safetensors") for key in client.list_keys("mlflow/"))
    assert all("/models/" in key for key in client.list_keys(ARTIFACT_STORE_PREFIX))


def test_no_secret_reaches_a_log_a_run_or_the_workspace(client, stack, sweep, ray_variables):
    texts = [stack.read_log(name) for name in stack.services]
    texts += [str(run.to_dictionary()) for run in client.search_runs()]
    texts.append(client.prefect.post("/logs/filter").text)
    workspace_files = [path for path in stack.workspace_root.rglob("*") if path.is_file()]
    texts += [path.read_text("latin-1") for path in workspace_files]
    combined_text = "".join(texts)
    all_secrets = [*stack.secrets, ray_variables["RAY_AUTH_TOKEN"]]
    assert [secret for secret in all_secrets if secret in combined_text] == []
