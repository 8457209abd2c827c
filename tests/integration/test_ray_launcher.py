"""Run Ray's cluster launcher and autoscaler on infra/ray-cluster.yaml, with SSH recorded only."""

import shlex
import subprocess
from unittest.mock import Mock

import pytest
import yaml
from ray.autoscaler._private import commands, providers
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.util import prepare_config

from tests.support.compose_files import INFRA_DIRECTORY, read_image_variables

TOKEN_PATH = "~/.ray/auth_token"
# What a machine with NVIDIA's container toolkit answers, by a part of the command
HOST_OUTPUTS = {
    "command -v docker": "/usr/bin/docker",
    ".Runtimes": "map[nvidia:{nvidia-container-runtime []} runc:{runc []}]",
    ".Config.Env": '["HOME=/home/plantlab"]',
    "printenv HOME": "/home/plantlab",
    "/proc/meminfo": "MemAvailable: 8000000 kB",
}


class RecordingProcessRunner:
    """Replaces `subprocess` in Ray's launcher, so that no ssh or rsync process starts."""

    DEVNULL = subprocess.DEVNULL

    def __init__(self):
        self.commands = []

    def check_output(self, command, **_):
        self.commands.append(command)
        outputs = (output for part, output in HOST_OUTPUTS.items() if part in command[-1])
        return next(outputs, "").encode()

    check_call = check_output

    def get_host_commands(self):
        """Return the shell command that each SSH call would run on the machine."""
        return [unwrap_login_shell(command[-1]) for command in self.commands if command[0] == "ssh"]


def unwrap_login_shell(command):
    return shlex.split(command)[-1].partition("&& (")[2].removesuffix(")")


def load_cluster_config(worker_count):
    config = yaml.safe_load((INFRA_DIRECTORY / "ray-cluster.yaml").read_text())
    config["provider"]["head_ip"] = "127.0.0.1"
    config["provider"]["worker_ips"] = [f"127.0.0.{2 + index}" for index in range(worker_count)]
    return prepare_config(config)


def isolate_launcher(monkeypatch, directory):
    (directory / ".ssh").mkdir()
    (directory / ".ssh" / "plantlab").touch()
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("RAY_TMPDIR", str(directory))
    monkeypatch.setattr(providers, "_provider_instances", {})
    monkeypatch.chdir(INFRA_DIRECTORY)


@pytest.fixture(scope="module")
def head_launch(tmp_path_factory):
    """The commands with which `ray up` sets the head up."""
    runner = RecordingProcessRunner()
    with pytest.MonkeyPatch.context() as monkeypatch:
        isolate_launcher(monkeypatch, tmp_path_factory.mktemp("launcher"))
        commands.get_or_create_head_node(
            load_cluster_config(worker_count=2),
            "ray-cluster.yaml",
            no_restart=False,
            restart_only=False,
            yes=True,
            override_cluster_name=None,
            _runner=runner,
        )
    return runner


def read_start_variables(head_launch, program, directory):
    """Return the variables with which the head's start command runs `program`."""
    (host_command,) = [text for text in head_launch.get_host_commands() if program in text]
    script = unwrap_login_shell(shlex.split(host_command)[-1]).partition(" </dev/null")[0]
    stub_path = directory / program.split()[0]
    stub_path.write_text("#!/bin/sh\nexec /usr/bin/env\n")
    stub_path.chmod(0o700)
    variables = read_image_variables() | {"PATH": str(directory)}
    output = subprocess.check_output(["/bin/sh", "-c", script], env=variables, text=True)
    return dict(line.split("=", 1) for line in output.splitlines())


def test_container_gets_every_gpu_from_the_nvidia_runtime(head_launch):
    (command,) = [text for text in head_launch.get_host_commands() if "docker run " in text]
    assert {"--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=all"} <= set(shlex.split(command))


def test_image_does_not_expose_gpus_that_kubernetes_did_not_allocate():
    assert "NVIDIA_VISIBLE_DEVICES" not in read_image_variables()


def test_mounted_token_file_is_the_empty_placeholder(head_launch):
    (source,) = [
        command[-2]
        for command in head_launch.commands
        if command[0] == "rsync" and command[-1].endswith(TOKEN_PATH)
    ]
    source_path = INFRA_DIRECTORY / source
    assert source_path.parent == INFRA_DIRECTORY
    assert source_path.read_text() == ""


@pytest.mark.parametrize("program", ["ray start", "setsid"])
def test_head_uses_autoscaler_v1_and_token_authentication(head_launch, program, tmp_path):
    variables = read_start_variables(head_launch, program, tmp_path)
    assert variables["RAY_enable_autoscaler_v2"] == "0"
    assert variables["RAY_AUTH_MODE"] == "token"


@pytest.mark.parametrize("worker_count", [1, 2, 4])
def test_autoscaler_v1_launches_every_listed_worker(worker_count, tmp_path, monkeypatch):
    isolate_launcher(monkeypatch, tmp_path)
    config = load_cluster_config(worker_count)
    config["provider"] |= {"foreground_node_launch": True, "disable_node_updaters": True}
    autoscaler = StandardAutoscaler(
        lambda: config,
        LoadMetrics(),
        gcs_client=Mock(),
        process_runner=RecordingProcessRunner(),
        prom_metrics=Mock(),
        max_failures=0,
    )

    autoscaler.update()

    worker_ips = autoscaler.provider.non_terminated_nodes({"ray-node-type": "worker"})
    assert worker_ips == config["provider"]["worker_ips"]
