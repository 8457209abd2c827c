"""Describe the champion, and link to MLflow's pages, for `plantlab status`."""

from urllib.parse import quote

from tasks.common.environment import override_variables
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import CHAMPION, ModelRegistry, open_registry
from tasks.services.endpoints import format_mlflow_link
from tasks.tracking.tracker import resolve_ui_url

# With MLflow's defaults, a server that is down would block the command for minutes.
FAIL_FAST_VARIABLES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "5"}


def describe_registry(workspace: Workspace, run_ids: list[str]) -> list[tuple[str, str]]:
    """Return links to `run_ids` and the champion's description, as pairs of a title and a text."""
    with override_variables(FAIL_FAST_VARIABLES):
        registry = open_registry(workspace)
        ui_url = resolve_ui_url(workspace, registry.client.tracking_uri)
        champion_rows = _describe_champion(registry, ui_url)
        experiment = registry.client.get_experiment_by_name(registry.name)
    if experiment is None:
        return champion_rows
    runs_path = f"experiments/{experiment.experiment_id}/runs"
    run_rows = [("", format_mlflow_link(ui_url, f"{runs_path}/{run_id}")) for run_id in run_ids]
    return run_rows + champion_rows


def _describe_champion(registry: ModelRegistry, ui_url: str) -> list[tuple[str, str]]:
    version = registry.get_aliases().get(CHAMPION)
    if version is None:
        return [("Champion", "none yet")]
    tags = registry.get_version(version).tags
    details = [tags.get("network", "")]
    if "dataset_version" in tags:
        details.append(f"dataset version {tags['dataset_version']}")
    if "test_accuracy" in tags:
        details.append(f"test accuracy {float(tags['test_accuracy']):.1%}")
    link = format_mlflow_link(ui_url, f"models/{quote(registry.name)}/versions/{version}")
    return [("Champion", f"version {version}: {', '.join(filter(None, details))}."), ("", link)]
