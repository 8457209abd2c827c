"""Check the workspace's settings and its default DVC remote."""

import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.diagnostics.redaction import redact_credentials
from tasks.diagnostics.results import NO_WORKSPACE_RESULT, CheckContext, CheckResult, Status

if TYPE_CHECKING:
    from tasks.storage.dvc_config import DvcRemote


def check_settings(context: CheckContext) -> Iterator[CheckResult]:
    """Check that `params.yaml` is valid. No custom network's code is imported."""
    if not context.workspace:
        yield NO_WORKSPACE_RESULT
        return
    from tasks.config.loader import load_settings_without_code

    load_settings_without_code(context.workspace.params_path)
    yield CheckResult(Status.PASSED, f"{context.workspace.params_path} is valid.")


def check_dvc_remote(context: CheckContext) -> Iterator[CheckResult]:
    """Write, read and delete a probe file in the default remote."""
    if not context.workspace:
        yield NO_WORKSPACE_RESULT
        return
    if not (context.workspace.root / ".dvc").is_dir():
        yield CheckResult(Status.SKIPPED, "DVC is not initialized; `plantlab data add` does that.")
        return
    from tasks.storage.dvc_config import load_dvc_config

    remote = load_dvc_config(context.workspace).default_remote
    if remote is None:
        raise PlantlabError("DVC has no default remote; run `dvc remote add -d NAME URL`.")
    probe_remote(remote)
    message = f"Wrote, read and deleted a probe file in '{remote.name}' ({remote.url})."
    yield CheckResult(Status.PASSED, message)


def probe_remote(remote: "DvcRemote") -> None:
    """Raise `PlantlabError` unless a file can be written to `remote`, read and deleted."""
    token = secrets.token_hex(16)
    operation = "Opening"
    try:
        filesystem = remote.filesystem
        if remote.url.startswith("s3://"):
            _validate_bucket_exists(remote)
        probe_path = f"{_get_probe_directory(remote)}/plantlab-doctor-{token}"
        with tempfile.TemporaryDirectory() as directory:
            upload_path = Path(directory, "upload")
            download_path = Path(directory, "download")
            upload_path.write_text(token)
            operation = "Writing to"
            filesystem.put_file(str(upload_path), probe_path)
            try:
                operation = "Reading from"
                filesystem.get_file(probe_path, str(download_path))
                if download_path.read_bytes() != token.encode():
                    raise OSError("the content differs from what was written")
                operation = f"Deleting plantlab-doctor-{token} from"
            finally:
                filesystem.rm_file(probe_path)
    except Exception as error:  # each kind of remote raises its own library's exceptions
        cause = redact_credentials(format_error(error), remote.options)
        raise PlantlabError(
            f"{operation} the remote '{remote.name}' ({remote.url}) failed ({cause}); check that "
            "it exists, and that your credentials may read, write and delete there. "
            "`dvc remote modify` changes its options."
        ) from None


def _validate_bucket_exists(remote: "DvcRemote") -> None:
    """Raise if the remote's bucket is missing, since some servers create one on a write."""
    bucket = remote.root.partition("/")[0]
    try:
        remote.filesystem.fs.call_s3("head_bucket", Bucket=bucket)
    except FileNotFoundError:
        raise PlantlabError(f"there is no bucket '{bucket}'") from None
    except PermissionError:
        pass  # a policy may grant access only below a prefix


def _get_probe_directory(remote: "DvcRemote") -> str:
    """Return the remote's root or, if `dvc push` has yet to create that directory, its ancestor."""
    if remote.filesystem.protocol != "local":
        return remote.root
    root = Path(remote.root)
    return str(next(path for path in (root, *root.parents) if path.exists()))
