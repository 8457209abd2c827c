"""Record which unlabeled images a distillation has trained on."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient

ARTIFACT_PATH = "unlabeled-photos.txt"  # of the parent run: one SHA-256 a line


def log_unlabeled_hashes(client: MlflowClient, parent_run_id: str, hashes: list[str]) -> None:
    """Store `hashes` with the parent run."""
    client.log_text(parent_run_id, "\n".join(hashes), ARTIFACT_PATH)


def load_unlabeled_hashes(client: MlflowClient, run_id: str) -> set[str]:
    """Return the hashes that the parent of `run_id` has stored, if any."""
    parent_run_id = client.get_run(run_id).data.tags["mlflow.parentRunId"]
    if all(file.path != ARTIFACT_PATH for file in client.list_artifacts(parent_run_id)):
        return set()
    with tempfile.TemporaryDirectory() as directory:
        path = client.download_artifacts(parent_run_id, ARTIFACT_PATH, directory)
        return set(Path(path).read_text().split())
