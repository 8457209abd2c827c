"""Read the files in infra/ with their own tools."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
INFRA_DIRECTORY = REPOSITORY_ROOT / "infra"
EXECUTABLE_SEARCH_PATH = os.pathsep.join(
    [
        sysconfig.get_path("scripts"),
        f"{sys.prefix}/compose/bin",
        os.environ["PATH"],
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
    ]
)
INSTALLATION_HINTS = {
    "docker-compose": "run `make compose`",
    "hadolint": "it is installed on x86-64 Linux only",
    "initdb": "install postgresql",
    "openssl": "install it",
    "wget": "install it",
}
CONTAINER_PORTS = {
    "postgres": 5432,
    "s3": 8333,
    "s3-grpc": 18333,
    "mlflow": 5000,
    "prefect": 4200,
    "worker": 4280,
}


def find_executable_or_skip(name):
    path = shutil.which(name, path=EXECUTABLE_SEARCH_PATH)
    if not path:
        pytest.skip(f"needs {name}; {INSTALLATION_HINTS[name]}")
    return path


def generate_secrets(output_directory, *options):
    """Run infra/generate_secrets.py, and return the completed process."""
    find_executable_or_skip("openssl")
    script_path = INFRA_DIRECTORY / "generate_secrets.py"
    command = [sys.executable, script_path, "--folder", output_directory, *options]
    return subprocess.run(command, capture_output=True, text=True)


def read_env_file(path):
    return dict(re.findall(r'(?m)^(\w+)=("[^"]*"|.*)$', path.read_text()))


def resolve_compose_project(env_path, *override_file_names):
    """Return the project as `docker-compose config` resolves it. A warning raises ValueError."""
    file_names = ("compose.yaml", *override_file_names)
    command = [find_executable_or_skip("docker-compose"), f"--env-file={env_path}"]
    command += [f"--file={INFRA_DIRECTORY / name}" for name in file_names]
    command += ["config", "--format=json"]
    result = subprocess.run(command, env={}, capture_output=True, text=True)
    if result.returncode or result.stderr:
        raise ValueError(result.stderr)
    return json.loads(result.stdout)


def read_image_variables():
    """Return the variables of the Dockerfile's ENV instructions."""
    dockerfile = (INFRA_DIRECTORY / "Dockerfile").read_text().replace("\\\n", " ")
    assignments = shlex.split(" ".join(re.findall(r"(?m)^ENV (.*)", dockerfile)))
    return dict(assignment.split("=", 1) for assignment in assignments)
