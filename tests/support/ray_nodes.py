"""A multi-node Ray cluster on loopback, whose nodes have declared GPUs and separate caches.

The cluster runs in a subprocess, where an empty file system is mounted over the workspace. Workers
that are assigned a declared GPU compute on the CPU, through `python_startup/gpu_emulation.py`.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import fork_server
from tests.support.process_utils import get_process_tree, kill_processes

MOUNT_NAMESPACE_COMMAND = ("unshare", "--mount", "--map-root-user", "sh", "-c")


class MultiNodeCluster:
    """Controls the subprocess that owns the cluster, with one line of JSON for each request."""

    def __init__(self, process, directory):
        self.process = process
        self.directory = directory
        self._raylet_pids = {}

    def add_node(self, name):
        """Start a node with one CPU and one declared GPU."""
        self._raylet_pids[name] = self._send_request("add_node", name)

    def get_node_processes(self, name):
        return get_process_tree(self._raylet_pids[name])

    def kill_node(self, name):
        kill_processes(self.get_node_processes(name))
        del self._raylet_pids[name]

    def get_cache_directory(self, name):
        return self.directory / name / "plantlab"

    def count_free_gpus(self):
        return self._send_request("count_free_gpus")

    def _send_request(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def run_multi_node_cluster(directory, port, variables, hidden_directory):
    """Start a head node with no CPUs on `port`, and yield its MultiNodeCluster.

    `variables` has Ray's token and the nodes' S3 credentials. The nodes see `hidden_directory` as
    empty, if this system allows mount namespaces.
    """
    # Unless it finds this file in HOME, Ray probes cloud metadata addresses.
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    command = [sys.executable, "-m", __name__, str(directory), str(port)]
    if supports_mount_namespaces():
        mount_script = 'mount -t tmpfs none "$0" && exec "$@"'
        command = [*MOUNT_NAMESPACE_COMMAND, mount_script, str(hidden_directory), *command]
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | variables | {"HOME": str(directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield MultiNodeCluster(process, directory)
        finally:
            kill_processes(get_process_tree(process.pid))


def supports_mount_namespaces():
    return subprocess.run([*MOUNT_NAMESPACE_COMMAND, "true"], capture_output=True).returncode == 0


def serve_requests(directory, port):
    from ray.cluster_utils import Cluster

    os.environ.update(PYTHONPATH=fork_server.get_startup_path(), PLANTLAB_TEST_EMULATE_GPUS="1")
    if fork_server.IS_SUPPORTED:  # a server of its own, so that workers are in this mount namespace
        socket_path = fork_server.start_fork_server(os.getpid(), fork_server.WORKER_MODULES)
        os.environ[fork_server.SOCKET_VARIABLE] = socket_path
    head_options = {"num_cpus": 0, "include_dashboard": False, "gcs_server_port": port}
    node_options = {"include_log_monitor": False}  # it polls every log file ten times a second
    cluster = Cluster(initialize_head=True, head_node_args=head_options | node_options)
    for line in sys.stdin:
        operation, *arguments = json.loads(line)
        if operation == "add_node":
            os.environ["XDG_CACHE_HOME"] = str(directory / arguments[0])
            node = cluster.add_node(num_cpus=1, num_gpus=1, **node_options)
            response = node.all_processes["raylet"][0].process.pid
        else:
            free_resources = cluster.global_state.available_resources_per_node().values()
            response = sum(resources.get("GPU", 0) for resources in free_resources)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]), int(sys.argv[2]))
