"""Write the audit report of a dataset version, and log it to MLflow."""

import logging
from pathlib import Path

from plantmodels.audit.report import generate_dataset_report
from plantmodels.common.files import write_atomically
from plantmodels.data.manifest import Manifest
from tasks.common.console import stderr_console
from tasks.common.provenance import get_code_version_tags
from tasks.common.workspace import Workspace
from tasks.config.loader import load_workspace_name
from tasks.storage.store_selection import open_pixel_cache
from tasks.tracking.keys import encode_key
from tasks.tracking.tracker import ExperimentTracker

logger = logging.getLogger(__name__)

ARTIFACT_NAME = "data-report.html"


def publish_dataset_report(workspace: Workspace, manifest: Manifest, output_path: Path) -> None:
    """Audit `manifest`, write the HTML page to `output_path`, and log it in a new MLflow run."""
    with stderr_console.status("Checking the labels and the backgrounds"):
        report = generate_dataset_report(manifest, open_pixel_cache(workspace))
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(report.html, "utf-8")
    logger.info("The report is in %s.", output_path)

    tracker = ExperimentTracker(workspace, load_workspace_name(workspace.params_path))
    params = {"dataset_version": manifest.id}
    tags = get_code_version_tags() | params | {"stage": "data"}
    metrics = {encode_key(*name.split("/", 1)): value for name, value in report.metrics.items()}
    with tracker.open_run(f"data {manifest.id}", params, tags) as run_id:
        tracker.log_metrics(run_id, metrics)
        tracker.client.log_text(run_id, report.html, ARTIFACT_NAME)
    logger.info("It is also in MLflow: %s", tracker.get_run_url(run_id))
