"""The workspace's registered model in MLflow: its versions, aliases, tags and files."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from plantmodels.common.errors import InfrastructureError, PlantlabError, format_suggestion
from tasks.common.formatting import pad_table_cells
from tasks.common.workspace import Workspace
from tasks.config.loader import allow_configured_networks, load_workspace_name
from tasks.registry.onnx_location import ONNX_ARTIFACT_PATH, ONNX_FORMAT_TAG
from tasks.services.mlflow_artifacts import is_readable_locally
from tasks.tracking.tracker import create_mlflow_client

if TYPE_CHECKING:
    from plantmodels.inference.trained_model import TrainedModel

CHAMPION = "champion"
PREVIOUS = "previous"
EDGE = "edge"  # the best distilled model
PYFUNC_ARTIFACT_PATH = "model"  # relative to the run's artifacts
SAVED_MODEL_PATH = "artifacts/model"  # relative to the pyfunc model
MODEL_CARD_ARTIFACT_PATH = "model-card.md"
MAX_DESCRIPTION_LENGTH = 5000
CHAMPION_NOTE_PATTERN = re.compile(r"plantlab last set the alias `champion` to .*\s*")


def get_best_alias(network: str) -> str:
    """Return the alias of the best version of `network`."""
    return "best-" + re.sub(r"[^\w-]", "-", network)


def get_verdict_tag(alias: str) -> str:
    """Return the key of the version tag that holds the gate's reason for `alias`."""
    return f"verdict_{alias}"


def describe_alias(alias: str) -> str:
    """Return what messages call the version that has `alias`."""
    return alias if alias == CHAMPION else f"{alias} model"


def format_override_hint(version: str, alias: str = CHAMPION) -> str:
    """Return the sentence that tells how to use a version that the gate rejected for `alias`."""
    option = " --edge" if alias == EDGE else ""
    return (
        f"To use version {version} anyway, pass `--model {version}`, or run "
        f"`plantlab promote {version}{option}`."
    )


def open_registry(workspace: Workspace) -> "ModelRegistry":
    """Connect to the registered model that `name` in the workspace's `params.yaml` selects."""
    client = create_mlflow_client(workspace)
    return ModelRegistry(client, load_workspace_name(workspace.params_path), workspace)


class ModelRegistry:
    """The registered model `name`, which need not exist yet. Version numbers are strings."""

    def __init__(self, client: MlflowClient, name: str, workspace: Workspace | None = None) -> None:
        self.client = client
        self.name = name
        self._workspace = workspace  # whose settings allow custom networks

    def get_aliases(self) -> dict[str, str]:
        """Return the version of each alias."""
        registered_model = self._find_registered_model()
        if registered_model is None:
            return {}
        return {alias: str(version) for alias, version in registered_model.aliases.items()}

    def set_alias(self, alias: str, version: str | None) -> None:
        """Point `alias` at `version`, or delete it if `version` is None."""
        if version:
            self.client.set_registered_model_alias(self.name, alias, version)
        else:
            self.client.delete_registered_model_alias(self.name, alias)

    def describe_champion(self, version: str) -> None:
        """Name `version` in the description, which is shown above the tags. Other text stays."""
        description = self.client.get_registered_model(self.name).description or ""
        other_text = CHAMPION_NOTE_PATTERN.sub("", description)
        note = f"plantlab last set the alias `champion` to **version {version}**.\n\n"
        if len(note + other_text) <= MAX_DESCRIPTION_LENGTH:
            self.client.update_registered_model(self.name, note + other_text)

    def resolve_version(self, reference: str) -> str:
        """Return the version that `reference` names, which is an alias or a version number."""
        aliases = self.get_aliases()
        if reference in aliases:
            return aliases[reference]
        model_versions = self.list_versions()
        if not model_versions:
            raise PlantlabError("No model is registered yet; run `plantlab sweep` first.")
        version_numbers = [str(model_version.version) for model_version in model_versions]
        if reference in version_numbers:
            return reference

        for model_version in reversed(model_versions):
            rejection_reason = model_version.tags.get(get_verdict_tag(reference))
            if rejection_reason:
                version = str(model_version.version)
                raise PlantlabError(
                    f"No version is {reference}. The gate's verdict on version {version} was: "
                    f"{rejection_reason}. {format_override_hint(version, reference)}"
                )
        if reference == CHAMPION:
            raise PlantlabError(
                f"No version is {CHAMPION}; run `plantlab sweep`, or choose one from "
                "`plantlab models` and pass it as `--model` or to `plantlab promote`."
            )
        suggestion = format_suggestion(reference, aliases or version_numbers)
        raise PlantlabError(f"There is no model '{reference}'; {suggestion}")

    def get_version(self, version: str) -> ModelVersion:
        """Return MLflow's record of `version`."""
        return self.client.get_model_version(self.name, version)

    def list_versions(self) -> list[ModelVersion]:
        """Return all versions, oldest first."""
        model_versions = self.client.search_model_versions(f"name = '{self.name}'")
        return sorted(model_versions, key=lambda model_version: int(model_version.version))

    def set_version_tags(self, version: str, tags: dict[str, str]) -> None:
        """Set `tags` on `version`, one request each."""
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, version, key, value)

    def get_model_tags(self) -> dict[str, str]:
        """Return the tags of the registered model itself."""
        registered_model = self._find_registered_model()
        return registered_model.tags if registered_model else {}

    def set_model_tag(self, key: str, value: str) -> None:
        """Set a tag of the registered model."""
        self.client.set_registered_model_tag(self.name, key, value)

    def delete_model_tag(self, key: str) -> None:
        """Delete a tag of the registered model."""
        self.client.delete_registered_model_tag(self.name, key)

    def save_model_card(self, version: str, markdown: str) -> None:
        """Store a model card as a run artifact, and its first lines as the description."""
        run_id = str(self.get_version(version).run_id)
        self.client.log_text(run_id, markdown, MODEL_CARD_ARTIFACT_PATH)
        description = pad_table_cells(markdown)
        if len(description) > MAX_DESCRIPTION_LENGTH:
            description = description[:MAX_DESCRIPTION_LENGTH].rpartition("\n")[0]
        self.client.update_model_version(self.name, version, description)

    def read_model_card(self, version: str) -> str:
        """Return the complete model card of `version`, in Markdown."""
        model_version = self.get_version(version)
        if not model_version.description:
            raise PlantlabError(
                f"Version {version} has no model card, because its flow stopped before the "
                "report; `plantlab models` lists its tags."
            )
        return self.read_artifact(str(model_version.run_id), MODEL_CARD_ARTIFACT_PATH)

    def download_model(self, version: str, output_directory: Path) -> Path:
        """Download the weights and JSON of `version`, without its code, to `output_directory`."""
        output_directory.mkdir(parents=True, exist_ok=True)
        run_id = self._get_readable_run_id(version)
        with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
            download_directory = self.client.download_artifacts(
                run_id, f"{PYFUNC_ARTIFACT_PATH}/{SAVED_MODEL_PATH}", temporary_directory
            )
            for path in Path(download_directory).iterdir():
                path.replace(output_directory / path.name)
        return output_directory

    def save_onnx_file(self, version: str, path: Path, format_version: int) -> None:
        """Store the ONNX file at `path`, which is named as in `ONNX_ARTIFACT_PATH`."""
        run_id = str(self.get_version(version).run_id)
        self.client.log_artifact(run_id, str(path), ONNX_ARTIFACT_PATH.partition("/")[0])
        self.set_version_tags(version, {ONNX_FORMAT_TAG: str(format_version)})

    def has_onnx_file(self, version: str, format_version: int) -> bool:
        """Return whether `version` has an ONNX file of `format_version`."""
        return self.get_version(version).tags.get(ONNX_FORMAT_TAG) == str(format_version)

    def download_onnx_file(self, version: str, output_directory: Path) -> Path:
        """Download the ONNX file of `version` into `output_directory`, and return its path."""
        run_id = self._get_readable_run_id(version)
        path = self.client.download_artifacts(run_id, ONNX_ARTIFACT_PATH, str(output_directory))
        return Path(path)

    def read_model_metadata(self, version: str) -> dict[str, Any]:
        """Return the `model.json` of `version`, without downloading its weights."""
        from plantmodels.inference.trained_model import METADATA_FILENAME  # imports torch

        artifact_path = f"{PYFUNC_ARTIFACT_PATH}/{SAVED_MODEL_PATH}/{METADATA_FILENAME}"
        return json.loads(self.read_artifact(self._get_readable_run_id(version), artifact_path))

    def read_artifact(self, run_id: str, artifact_path: str) -> str:
        """Return the text of a run's artifact."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = self.client.download_artifacts(run_id, artifact_path, temporary_directory)
            return Path(path).read_text("utf-8")

    def load_model(self, version: str, device: str | None = None) -> "TrainedModel":
        """Load `version` with the installed code, on `device` or else on the fastest one."""
        from plantmodels.common.hardware import select_device
        from plantmodels.inference.trained_model import TrainedModel

        if self._workspace:  # a server follows its alias to networks that are named after it starts
            with suppress(PlantlabError):  # an invalid `params.yaml` must not stop it
                allow_configured_networks(self._workspace.params_path)
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = self.download_model(version, Path(temporary_directory))
            return TrainedModel.load(model_directory, device or select_device())

    def _get_readable_run_id(self, version: str) -> str:
        """Return the id of the run that stores `version`, if this machine can read its files."""
        run_id = str(self.get_version(version).run_id)
        artifact_uri = self.client.get_run(run_id).info.artifact_uri
        if artifact_uri.startswith("file:") and not is_readable_locally(artifact_uri):
            raise PlantlabError(
                f"The files of version {version} are in {artifact_uri}, which this machine cannot "
                "read; mount or restore that directory. If it is in another user's workspace, "
                "their next `plantlab sweep` or `train` copies it to the shared artifact root."
            )
        return run_id

    def _find_registered_model(self) -> RegisteredModel | None:
        """Return None only if MLflow reports that the model does not exist; an outage raises."""
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            # MLflow's message contains the URI, which may include a password.
            is_outage = error.get_http_status_code() >= 500
            raise (InfrastructureError if is_outage else PlantlabError)(
                f"The registry cannot be reached ({error.error_code}), so nothing was done "
                "with its models; check the server in MLFLOW_TRACKING_URI."
            ) from None
