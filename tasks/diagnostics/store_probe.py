"""Verify that a Ray node and the driver share the store of datasets and checkpoints.

The driver writes a probe file. Each node writes its own beside it, and reads the driver's. Ray
workers import this module, so its driver-side functions import DVC and the settings late.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from plantmodels.common.errors import PlantlabError
from tasks.common.workspace import Workspace
from tasks.diagnostics.redaction import redact_credentials

DRIVER_FILE_NAME = "driver"


@contextmanager
def open_store_probe(workspace: Workspace) -> Iterator[Callable[[], None]]:
    """Yield a function for a node, which raises `PlantlabError` unless it can use the store.

    The store is the one that `open_artifact_store` selects, which would also push the dataset.
    """
    from tasks.config.loader import load_settings_without_code
    from tasks.storage.aws_profile import add_profile_location
    from tasks.storage.dvc import get_s3_remote_options
    from tasks.storage.s3_artifact_store import UNSUPPORTED_OPTIONS, S3ArtifactStore

    key = f"doctor-{secrets.token_hex(8)}"
    options = get_s3_remote_options(workspace) if (workspace.root / ".dvc").is_dir() else None
    if not options or any(name.startswith(UNSUPPORTED_OPTIONS) for name in options):
        flows_directory = workspace.get_state_directory("flows")
        with tempfile.TemporaryDirectory(prefix=key, dir=flows_directory.parent) as directory:
            Path(directory, DRIVER_FILE_NAME).touch()
            yield partial(verify_shared_directory, Path(directory), workspace.root)
        return

    options = add_profile_location(options)
    workspace_name = load_settings_without_code(workspace.params_path).name
    store = S3ArtifactStore(options["url"], workspace_name, tuple(options.items()))
    with _redact_errors(options), tempfile.NamedTemporaryFile() as file:
        store.upload(f"{key}/{DRIVER_FILE_NAME}", Path(file.name), retry=False)
    try:
        yield partial(verify_s3_store, options, workspace_name, key)
    finally:
        with _redact_errors(options):
            store.delete(key)


def verify_shared_directory(probe_directory: Path, workspace_root: Path) -> None:
    """Raise unless this node sees the driver's file in `probe_directory`, and can write there."""
    try:
        (probe_directory / DRIVER_FILE_NAME).read_bytes()
        tempfile.TemporaryFile(dir=probe_directory).close()
    except OSError as error:
        raise PlantlabError(
            f"It cannot use {workspace_root} ({error.strerror}); give the workspace an S3 remote "
            "with `dvc remote add -d NAME s3://BUCKET/PREFIX`, or share its disk."
        ) from None


def verify_s3_store(options: Mapping[str, str], workspace_name: str, key: str) -> None:
    """Raise unless this node can write under `key`, and read the driver's file there."""
    from tasks.storage.s3_artifact_store import S3ArtifactStore

    store = S3ArtifactStore(options["url"], workspace_name, tuple(options.items()))
    with _redact_errors(options), tempfile.TemporaryDirectory() as directory:
        node_path = Path(directory, secrets.token_hex(8))
        node_path.touch()
        # The upload is first, since only it can fail without waiting for the end of an outage.
        store.upload(f"{key}/{node_path.name}", node_path, retry=False)
        try:
            driver_path = Path(directory, DRIVER_FILE_NAME)
            is_shared = store.download(f"{key}/{DRIVER_FILE_NAME}", driver_path).exists()
        finally:
            store.delete(f"{key}/{node_path.name}")
    if not is_shared:
        raise PlantlabError(
            f"It reaches another {store.location} than the driver; give both the same "
            "AWS_ENDPOINT_URL, or set the remote's `endpointurl`."
        )


@contextmanager
def _redact_errors(remote_options: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except PlantlabError as error:
        raise PlantlabError(redact_credentials(str(error), remote_options)) from None
