"""The results of studies' completed runs, which later flows reuse by run key.

studies/<run key>/model      the saved model
studies/<run key>/run.json   its epoch history and validation predictions; written last
"""

import json

from plantmodels.common.files import validate_format_version, write_atomically
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec
from tasks.storage.artifact_store import ArtifactStore

FORMAT_VERSION = 1


def save_cached_result(artifact_store: ArtifactStore, run: RunResult) -> None:
    """Store the result of `run`, whose model must already be stored."""
    record = {
        "format": FORMAT_VERSION,
        "history": run.history,
        "val_predictions": run.val_predictions,
        "trained_with": run.trained_with,
    }
    key = _get_record_key(run.spec)
    with artifact_store.open_local_path(key) as path:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(record))
        artifact_store.upload(key, path)


def load_cached_result(artifact_store: ArtifactStore, spec: RunSpec) -> RunResult | None:
    """Return the stored result of `spec`, or None if it or its model is missing."""
    key = _get_record_key(spec)
    if not (artifact_store.exists(key) and artifact_store.exists(spec.model_key)):
        return None
    with artifact_store.open_local_path(key) as path:
        record = json.loads(artifact_store.download(key, path).read_text())
        validate_format_version(record["format"], FORMAT_VERSION, path)
    return RunResult(
        spec,
        status="completed",
        history=record["history"],
        val_predictions=record["val_predictions"],
        trained_with=record["trained_with"],
    )


def _get_record_key(spec: RunSpec) -> str:
    return f"studies/{spec.run_key}/run.json"
