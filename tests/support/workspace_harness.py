"""Drive a workspace through the `plantlab` command, and read the state that it stores."""

import csv
import io
import os
import subprocess
import sys
import sysconfig
import uuid
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from ruamel.yaml import YAML

from tasks.config.parsing import parse_yaml
from tasks.services.prefect_server import stop_client_workers
from tests.support.background_process import BackgroundProcess
from tests.support.load_check import patch_load_check_process

FLOW_COMMANDS = ("sweep", "train", "retrain", "study", "distill")
GIT_IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
SUBPROCESS_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class CommandResult:
    returncode: int
    stdout: str
    stderr: str

    def parse_csv(self):
        """Return standard output as one dictionary for each CSV row."""
        return list(csv.DictReader(self.stdout.splitlines()))


class WorkspaceHarness:
    """A workspace at `root`.

    Methods that run a command take environment variables as keyword arguments, where None unsets
    one. They are applied over `variables`. The commands in FLOW_COMMANDS use `prefect_server`,
    unless PREFECT_API_URL is among these variables.
    """

    def __init__(self, root, prefect_server=None):
        self.root = root
        self.prefect_server = prefect_server
        self.variables = {}
        self.scripts_directory = sysconfig.get_path("scripts")

    def run(self, *arguments, expect_failure=False, **variables):
        """Run `plantlab ARGUMENTS` in this process, and assert on its exit code."""
        from plantlab.cli import run_cli

        arguments = [str(argument) for argument in arguments]
        is_flow = bool(arguments) and arguments[0] in FLOW_COMMANDS
        stdout = create_capture_stream()
        stderr = create_capture_stream()
        with (
            self.activate(is_flow, **variables),
            patch_load_check_process() if is_flow else nullcontext(),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            returncode = run_cli(arguments)
        result = CommandResult(returncode, read_capture_stream(stdout), read_capture_stream(stderr))
        return check_exit_code(result, expect_failure)

    def read_table(self, *arguments, **variables):
        """Run `plantlab ARGUMENTS` in this process, and return the CSV rows that it prints."""
        return self.run(*arguments, **variables).parse_csv()

    @contextmanager
    def activate(self, use_prefect=False, **variables):
        """Enter the workspace, and restore the directory, environment and Prefect settings after.

        With `use_prefect`, the block can call a flow as a Python function.
        """
        environment = self.build_environment(use_prefect, **variables)
        prefect_context = sys.modules.get("prefect.context")
        original_settings = getattr(prefect_context, "GLOBAL_SETTINGS_CONTEXT", None)
        try:
            with patch.dict(os.environ, environment, clear=True), chdir(self.root):
                if use_prefect:
                    import prefect.context  # noqa: F401

                    reload_prefect_settings()
                yield self
        finally:
            if use_prefect:
                stop_client_workers()
            if original_settings:
                prefect_context.GLOBAL_SETTINGS_CONTEXT = original_settings
            else:  # the block may have imported Prefect, with `environment`
                reload_prefect_settings()

    def run_subprocess(self, *command, expect_failure=False, use_prefect=None, **variables):
        """Run any program in the workspace, such as `git` or `dvc`, and assert on its exit code."""
        process = subprocess.run(
            [str(argument) for argument in command],
            cwd=self.root,
            env=self._build_subprocess_environment(command, use_prefect, variables),
            capture_output=True,
            text=True,
            timeout=SUBPROCESS_TIMEOUT_SECONDS,
        )
        result = CommandResult(process.returncode, process.stdout, process.stderr)
        return check_exit_code(result, expect_failure)

    def start_process(self, *command, use_prefect=None, **variables):
        """Start any program in the workspace. Use the result as a context manager."""
        return BackgroundProcess(
            [str(argument) for argument in command],
            log_path=self.root.parent / f"process-{uuid.uuid4().hex[:8]}.log",
            cwd=self.root,
            env=self._build_subprocess_environment(command, use_prefect, variables),
        )

    def build_environment(self, use_prefect=False, **variables):
        overrides = self.variables | variables
        environment = dict(os.environ)
        environment["PATH"] = f"{self.scripts_directory}{os.pathsep}{os.environ['PATH']}"
        if use_prefect and self.prefect_server and "PREFECT_API_URL" not in overrides:
            environment |= self.prefect_server.get_client_variables()
        environment |= overrides
        return {name: str(value) for name, value in environment.items() if value is not None}

    def _build_subprocess_environment(self, command, use_prefect, variables):
        if use_prefect is None:
            use_prefect = command[0] == "plantlab" and command[1] in FLOW_COMMANDS
        return self.build_environment(use_prefect, **variables)

    def commit_to_git(self):
        self.run_subprocess("git", "add", ".")
        self.run_subprocess("git", *GIT_IDENTITY, "commit", "--allow-empty", "--message", "Update")

    @property
    def params_path(self):
        return self.root / "params.yaml"

    def update_params(self, values):
        """Set dotted keys in params.yaml, as in `{"retrain.min_photos": 10}`."""
        yaml = YAML()
        params = yaml.load(self.params_path)
        for dotted_key, value in values.items():
            *section_names, key = dotted_key.split(".")
            section = params
            for name in section_names:
                section = section.setdefault(name, {})
            section[key] = value
        yaml.dump(params, self.params_path)

    @property
    def model_name(self):
        """The name of the MLflow experiment and of the registered model."""
        return parse_yaml(self.params_path, self.params_path.name)["name"]

    @property
    def tracking_uri(self):
        return f"sqlite:///{self.root}/.plantlab/mlflow/mlflow.db"

    @property
    def mlflow_client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.tracking_uri, self.tracking_uri)

    def search_runs(self, filter_string=""):
        """Return the MLflow runs that match `filter_string`, newest first."""
        experiment = self.mlflow_client.get_experiment_by_name(self.model_name)
        if experiment is None:
            return []
        return list(self.mlflow_client.search_runs([experiment.experiment_id], filter_string))

    def get_aliases(self):
        """Return the version number that each alias of the registered model points to."""
        aliases = self.mlflow_client.get_registered_model(self.model_name).aliases
        return {alias: int(version) for alias, version in aliases.items()}

    def get_model_version(self, version_or_alias):
        version = self.get_aliases().get(version_or_alias, version_or_alias)
        return self.mlflow_client.get_model_version(self.model_name, str(version))


def reload_prefect_settings():
    """Make Prefect read the environment again, if it has been imported."""
    context_module = sys.modules.get("prefect.context")
    if context_module:
        context_module.refresh_global_settings_context()


def create_capture_stream():
    return io.TextIOWrapper(io.BytesIO(), encoding="utf-8", errors="replace", write_through=True)


def read_capture_stream(stream):
    return stream.buffer.getvalue().decode()


def check_exit_code(result, expect_failure):
    has_failed = result.returncode != 0
    assert has_failed == expect_failure, (
        f"Exit code {result.returncode} with expect_failure={expect_failure}:\n"
        f"{result.stdout}{result.stderr}"
    )
    return result
