"""Create workspaces by copying templates that are built once a test run."""

import shutil

from tests.support.workspace_harness import WorkspaceHarness

MODEL_NAME = "leaves"
IMAGES_PER_CLASS = 60
TEMPLATE_PARAMS = {
    "preset": "debug",
    "presets.debug.networks.ea-hfa.backbone": "test_resnet",
    "sweep.cpus_per_trial": 1,
    "retrain.settle": "0s",
}
# One Ray worker at a time: trials run in a known order, and fewer processes import torch.
ONE_RAY_CPU = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
NO_LEARNING_OPTIONS = ("--set=train.lr=1e-9", "--set=train.epochs=1", "--set=train.passes=0.2")
# Without a budget, a slow machine runs the same trials. Of PLTransformer's learning rates, the
# first diverges and the others are too small to learn.
SWEEP_PARAMS = {
    "presets.debug.sweep.budget": "none",
    "presets.debug.sweep.finalists": 1,
    "presets.debug.networks.ea-hfa.backbone": "test_efficientnet",  # learns in these epochs
    "presets.debug.networks.ea-hfa.epochs": 3,
    "presets.debug.networks.ea-hfa.passes": 3,  # enough steps for any of the searched settings
    "presets.debug.networks.ea-hfa.image_size": 32,
    "presets.debug.networks.pltransformer.image_size": 32,
    "presets.debug.search.pltransformer": {"dilations": None, "lr": [1e30, 1e-9, 2e-9]},
}


class WorkspaceFactory:
    """Each `create_*` method returns a WorkspaceHarness that the caller may change."""

    def __init__(self, cache, tmp_path_factory, prefect_server):
        self.cache = cache
        self.tmp_path_factory = tmp_path_factory
        self.prefect_server = prefect_server

    def create_empty(self):
        """Return a workspace after `plantlab init`, with TEMPLATE_PARAMS."""
        return self.copy_workspace(self._get_empty_template())

    def create_with_dataset(self):
        """Return a workspace with the synthetic sample as its dataset, and an MLflow schema."""
        return self.copy_workspace(self._get_dataset_template())

    def create_with_champion(self):
        """Return a workspace whose version 1, a small PLTransformer, is the champion."""
        template = self.get_or_build_template(
            "champion",
            self._get_dataset_template,
            lambda workspace: workspace.run("train", "--model", "pltransformer"),
        )
        return self.copy_workspace(template)

    def create_with_field_champion(self, fork_variables):
        """Return a workspace whose champion has several labels, a severity and an ONNX file."""

        def train_model(workspace):
            from tests.support.field_sheet import write_field_sheet

            self.install_mlflow_schema(workspace.root)
            sheet_path = write_field_sheet(self.get_sample_directory(), workspace.root / "all.csv")
            workspace.run("data", "add", self.get_sample_directory(), "--labels", sheet_path)
            workspace.update_params({"presets.debug.registry.onnx": True})
            workspace.run("train", "--model=pltransformer", **fork_variables)

        template = self.get_or_build_template("field", self._get_empty_template, train_model)
        return self.copy_workspace(template)

    def create_with_rejected_model(self):
        """Return a workspace with no champion, whose version 1 has learned nothing."""

        def train_model(workspace):
            self.install_mlflow_schema(workspace.root)
            data_option = f"--data={self.get_sample_directory()}"
            workspace.run("train", "--model=pltransformer", data_option, *NO_LEARNING_OPTIONS)

        template = self.get_or_build_template("rejected", self._get_empty_template, train_model)
        return self.copy_workspace(template)

    def get_sweep_template(self, fork_variables):
        """Return a read-only workspace in which `dvc repro` has swept both networks.

        The sweep started its own Prefect server and Ray cluster. Its standard output and its home
        directory are `stdout.txt` and `home`, beside the workspace's root.
        """

        def run_pipeline(workspace):
            shutil.copytree(self.get_sample_directory(), workspace.root / "photos")
            self.install_mlflow_schema(workspace.root)
            self.prefect_server.install_schema(workspace.root)
            workspace.update_params(SWEEP_PARAMS)
            (workspace.root / "tasks.py").touch()  # the user's own, which workers must not import
            workspace.variables |= fork_variables
            workspace.commit_to_git()
            home_directory = workspace.root.parent / "home"
            home_directory.mkdir()
            result = workspace.run_subprocess("dvc", "repro", HOME=home_directory, **ONE_RAY_CPU)
            (workspace.root.parent / "stdout.txt").write_text(result.stdout)

        return self.get_or_build_template("sweep", self._get_empty_template, run_pipeline)

    def copy_workspace(self, source):
        root = self.tmp_path_factory.mktemp("workspace") / MODEL_NAME
        shutil.copytree(source.root, root, symlinks=True)
        return WorkspaceHarness(root, self.prefect_server)

    def get_or_build_template(self, name, get_base_workspace, modify_workspace):
        """Return the read-only template `name`, building it once for all xdist workers.

        It is a copy of `get_base_workspace()` that `modify_workspace(harness)` has changed.
        """

        def build_template(directory):
            shutil.copytree(get_base_workspace().root, directory / MODEL_NAME, symlinks=True)
            modify_workspace(self._open_template(directory))

        return self._open_template(self.cache.get_or_build(name, build_template))

    def get_sample_directory(self):
        """Return the read-only synthetic sample, which has a subdirectory for each class."""

        def build_sample(directory):
            from plantmodels.data.synthetic import write_synthetic_dataset

            write_synthetic_dataset(directory / "photos", IMAGES_PER_CLASS)

        return self.cache.get_or_build("sample", build_sample) / "photos"

    def get_mlflow_database_template(self):
        """Return a read-only SQLite file with MLflow's schema and no runs."""

        def create_schema(directory):
            from mlflow import MlflowClient

            MlflowClient(f"sqlite:///{directory}/mlflow.db")

        return self.cache.get_or_build("mlflow-schema", create_schema) / "mlflow.db"

    def install_mlflow_schema(self, workspace_root):
        """Give the workspace at `workspace_root` an empty MLflow database."""
        mlflow_directory = workspace_root / ".plantlab" / "mlflow"
        mlflow_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.get_mlflow_database_template(), mlflow_directory)

    def _open_template(self, directory):
        return WorkspaceHarness(directory / MODEL_NAME, self.prefect_server)

    def _get_empty_template(self):
        def initialize_workspace(directory):
            workspace = self._open_template(directory)
            workspace.root.mkdir()
            workspace.run("init")
            workspace.update_params(TEMPLATE_PARAMS)

        return self._open_template(self.cache.get_or_build("empty", initialize_workspace))

    def _get_dataset_template(self):
        def add_dataset(workspace):
            self.install_mlflow_schema(workspace.root)
            workspace.run("data", "add", self.get_sample_directory())

        return self.get_or_build_template("dataset", self._get_empty_template, add_dataset)
