"""Run the services of infra/compose.yaml as plain processes on loopback.

Commands, variables, files, start order and health checks come from the compose file and the
Dockerfile. Only host names, ports and paths are changed, and the images' entry points emulated.
"""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tasks.services.processes import find_processes_by_environment
from tests.support.compose_files import (
    CONTAINER_PORTS,
    EXECUTABLE_SEARCH_PATH,
    REPOSITORY_ROOT,
    find_executable_or_skip,
    generate_secrets,
    read_env_file,
    read_image_variables,
    resolve_compose_project,
)
from tests.support.process_utils import get_process_tree, kill_processes
from tests.support.s3_server import INTERNAL_PORT_OPTIONS, WEED_EXECUTABLE

# These variables are not inherited, so that a developer's own services are never reached.
EXCLUDED_VARIABLE_PATTERN = re.compile(
    r"(AWS_|COMPOSE_|MLFLOW_|PG|PREFECT_|RAY_ADDRESS|RAY_AUTH|WEED_)"
)
# A service's descendants inherit it, so it also finds orphaned processes.
SERVICE_MARKER_VARIABLE = "PLANTLAB_TEST_SERVICE"
STARTUP_TIMEOUT_SECONDS = 300


@contextmanager
def run_team_stack(variables_by_service):
    """Yield a TeamStack once every service is healthy, with `variables_by_service` added."""
    for name in ("docker-compose", "initdb", "openssl", "wget"):
        find_executable_or_skip(name)
    if not WEED_EXECUTABLE:
        pytest.skip("needs SeaweedFS; run `make s3-server`")
    # Not under pytest's directory, which Postgres's user cannot enter when the tests run as root.
    with tempfile.TemporaryDirectory(prefix="team-") as directory:
        stack = TeamStack(Path(directory), variables_by_service)
        try:
            stack.start_all_services()
            yield stack
        finally:
            for name in reversed(stack.services):
                stack.kill_service(name)
            for port in stack.ports.values():
                for socket_path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    socket_path.unlink()


class TeamStack:
    """The compose project, with each service's file system under `directory / name`.

    Attributes:
        services: The compose file's service definitions, by name.
        ports: The loopback port that replaces each one in CONTAINER_PORTS.
        client_variables: The contents of client.env, for MLflow, Prefect and S3.
        workspace_root: The worker's workspace.
        secrets: Every generated secret.
    """

    def __init__(self, directory, variables_by_service):
        self.directory = directory
        directory.chmod(0o711)
        generate_secrets(directory).check_returncode()
        project = resolve_compose_project(directory / ".env")
        self.services = project["services"]
        self.ports = find_free_ports([*CONTAINER_PORTS, *INTERNAL_PORT_OPTIONS])
        self._processes = {}
        self._startup_failed = threading.Event()
        for name in self.services:
            self._create_file_system(name, project["configs"])
        self._environments = {name: self._build_environment(name) for name in self.services}
        for name, variables in variables_by_service.items():
            self._environments[name] |= variables
        self.workspace_root = Path(self._environments["worker"]["PLANTLAB_WORKSPACE"])
        self.client_variables = {
            name: self._rewrite_addresses(value)
            for name, value in read_env_file(directory / "client.env").items()
        }
        self.secrets = read_secrets(directory)

    def read_log(self, name):
        """Return all output of a service, across its restarts."""
        return (self.directory / f"{name}.log").read_text(errors="replace")

    def start_all_services(self):
        """Start each service as soon as those that it depends on are healthy."""
        finished_events = {name: threading.Event() for name in self.services}

        def start_after_dependencies(name):
            for dependency in self.services[name].get("depends_on", {}):
                finished_events[dependency].wait()
            try:
                if not self._startup_failed.is_set():
                    self.start_service(name)
            except BaseException:
                self._startup_failed.set()
                raise
            finally:
                finished_events[name].set()

        with ThreadPoolExecutor(len(self.services)) as pool:
            try:
                list(pool.map(start_after_dependencies, self.services))
            except BaseException:
                self._startup_failed.set()
                raise

    def start_service(self, name):
        """Start a service on its previous ports and data, and wait until it is healthy."""
        is_new_database = name == "postgres" and self._initialize_postgres()
        process = self._start_process(name, self._build_command(name))
        self._processes[name] = process
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not self._is_healthy(name):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not start:\n{self.read_log(name)[-6000:]}")
            if self._startup_failed.wait(0.2):
                return
        if is_new_database:
            self._run_postgres_init_scripts()

    def kill_service(self, name):
        """Kill a service as a crash of its container would, keeping its data."""
        main_process = self._processes.get(name)
        if name == "postgres" and main_process:
            main_process.send_signal(signal.SIGQUIT)  # SIGKILL would leak its shared memory
            main_process.wait()
        while True:
            processes = list(filter(may_hold_ports, self._find_processes(name)))
            if not processes:
                break
            kill_processes(processes)
            while any(map(may_hold_ports, processes)):
                time.sleep(0.02)
        if main_process:
            self._processes.pop(name).wait()

    def _find_processes(self, name):
        """Return a service's process and all its descendants."""
        marker = str(self.directory / name)
        processes = set(find_processes_by_environment(SERVICE_MARKER_VARIABLE, marker))
        # Ray and Postgres overwrite their environments with their process titles.
        if name in self._processes and self._processes[name].poll() is None:
            processes.update(get_process_tree(self._processes[name].pid))
        for process in list(processes):
            with suppress(psutil.NoSuchProcess):
                processes.update(process.children(recursive=True))
        return processes

    def _rewrite_addresses(self, text):
        """Replace container host names and ports with those on loopback."""
        host_pattern = rf"0\.0\.0\.0|\b(?:{'|'.join(self.services)})(?=:\d+\b)"
        text = re.sub(host_pattern, "127.0.0.1", text)
        port_map = {str(port): str(self.ports[name]) for name, port in CONTAINER_PORTS.items()}
        return re.sub(rf"\b(?:{'|'.join(port_map)})\b", lambda match: port_map[match[0]], text)

    def _rewrite_for_host(self, name, text):
        """Replace the container paths and addresses in an argument or variable of a service."""
        text = re.sub(r"(^|=)(?=/(?:data|home|run)\b)", rf"\g<1>{self.directory / name}", text)
        return self._rewrite_addresses(text).replace("/opt/plantlab", str(REPOSITORY_ROOT))

    def _create_file_system(self, name, configs):
        root = self.directory / name
        home = root / "home" / "plantlab"
        home.mkdir(parents=True)
        (root / "data").mkdir()
        # Unless it finds this file in HOME, Ray probes cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        for config in self.services[name].get("configs", []):
            path = root / config["target"].lstrip("/")
            path.parent.mkdir(exist_ok=True)
            path.write_text(configs[config["source"]]["content"])
        user = get_service_user(name)
        if user:
            for path in [root, *root.rglob("*")]:
                shutil.chown(path, user)
        root.chmod(0o700)

    def _build_environment(self, name):
        service = self.services[name]
        root = self.directory / name
        environment = {
            key: value
            for key, value in os.environ.items()
            if not EXCLUDED_VARIABLE_PATTERN.match(key)
        }
        environment |= {
            "HOME": str(root / "home" / "plantlab"),
            "PATH": EXECUTABLE_SEARCH_PATH,
            "no_proxy": "127.0.0.1",
            SERVICE_MARKER_VARIABLE: str(root),
        }
        image_variables = read_image_variables() if service["image"].startswith("plantlab:") else {}
        for key, value in (image_variables | service["environment"]).items():
            environment[key] = self._rewrite_for_host(name, value)
        if environment.get("PGHOST") in self.services:
            environment["PGHOST"] = "127.0.0.1"
        if name == "postgres":
            environment |= {"PGDATA": str(root / "data"), "LC_ALL": "C"}
        return environment

    def _build_command(self, name):
        command = [self._rewrite_for_host(name, word) for word in self.services[name]["command"]]
        if name == "s3":
            port_options = [f"-{option}={self.ports[option]}" for option in INTERNAL_PORT_OPTIONS]
            return [WEED_EXECUTABLE, *command, *port_options, "-volume.minFreeSpace=0"]
        if name == "postgres":
            return [*command, "-c", "unix_socket_directories=", "-c", "fsync=off"]
        return command

    def _start_process(self, name, command, **variables):
        with (self.directory / f"{name}.log").open("a") as log_file:
            return subprocess.Popen(
                command,
                cwd=self.directory / name / "data",
                env=self._environments[name] | variables,
                user=get_service_user(name),
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def _is_healthy(self, name):
        # Try the port first, which is far cheaper than the health check's subprocess.
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", self.ports[name])) != 0:
                return False
        _, *health_check = self.services[name]["healthcheck"]["test"]
        command = [self._rewrite_for_host(name, word) for word in health_check]
        return self._start_process(name, command).wait() == 0

    def _run_postgres_command(self, command, **variables):
        if self._start_process("postgres", command, **variables).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.read_log('postgres')}")

    def _initialize_postgres(self):
        """Run `initdb` if the volume is empty, as the image does, and return whether it was."""
        root = self.directory / "postgres"
        if any((root / "data").iterdir()):
            return False
        variables = self._environments["postgres"]
        password_path = root / "password"
        password_path.write_text(variables["POSTGRES_PASSWORD"])
        shutil.chown(password_path, get_service_user("postgres") or os.getuid())
        options = ["--username=postgres", f"--pwfile={password_path}", "--no-sync"]
        self._run_postgres_command(["initdb", *options, *variables["POSTGRES_INITDB_ARGS"].split()])
        return True

    def _run_postgres_init_scripts(self):
        password = self._environments["postgres"]["POSTGRES_PASSWORD"]
        command = ["psql", "--host=127.0.0.1", "--username=postgres", "--set=ON_ERROR_STOP=1"]
        scripts_directory = self.directory / "postgres" / "docker-entrypoint-initdb.d"
        for script_path in sorted(scripts_directory.iterdir()):
            self._run_postgres_command([*command, f"--file={script_path}"], PGPASSWORD=password)


def read_secrets(directory):
    """Return the passwords, a line of the private key, and Ray's token."""
    variables = read_env_file(directory / ".env")
    del variables["ADDRESS"]
    private_key_line = variables.pop("S3_GRPC_PEM").splitlines()[2]
    ray_token = read_env_file(directory / "node.env")["RAY_AUTH_TOKEN"]
    return [*variables.values(), private_key_line, ray_token]


def get_service_user(name):
    """Return the user to switch to, if any. Postgres refuses to run as root."""
    return "nobody" if name == "postgres" and os.geteuid() == 0 else None


def may_hold_ports(process):
    """Return whether `process` is running, or is a zombie whose other threads still are."""
    try:
        has_exited = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not has_exited
    except psutil.NoSuchProcess:
        return False


def find_free_ports(names):
    """Return a free port for each name.

    The ports are above Ray's and below the ephemeral range, so none is taken during an outage.
    """
    candidates = iter(random.SystemRandom().sample(range(20000, 32768), 1000))
    ports = {}
    for name in names:
        while name not in ports:
            with suppress(OSError), socket.create_server(("127.0.0.1", next(candidates))) as server:
                ports[name] = server.getsockname()[1]
    return ports
