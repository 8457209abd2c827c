"""The remote and the cache that a workspace's DVC configuration names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dvc.config import Config
from dvc.exceptions import DvcException
from dvc.fs import FileSystem, get_cloud_fs, get_fs_config

from plantmodels.common.errors import InfrastructureError, PlantlabError, is_disk_full
from tasks.common.formatting import format_error
from tasks.common.workspace import Workspace
from tasks.storage.dvc_objects import get_object_path

S3_TIMEOUT_SECONDS = {"connect_timeout": 5, "read_timeout": 60}  # DVC sets none
LOCATION_OPTIONS = ("url", "endpointurl", "region", "profile")
UNLISTABLE_SCHEMES = ("http://", "https://")


class RemoteError(InfrastructureError):
    """A DVC remote could not be read or written."""


@dataclass(frozen=True)
class DvcRemote:
    """A remote, identified by its URL, with access through DVC's own filesystem classes."""

    name: str = field(compare=False)
    url: str
    options: dict[str, Any] = field(compare=False, repr=False)  # may hold a secret

    @cached_property
    def _filesystem_and_root(self) -> tuple[FileSystem, str]:
        defaults = S3_TIMEOUT_SECONDS if self.url.startswith("s3://") else {}
        filesystem_class, options, root = get_cloud_fs(None, **defaults | self.options)
        return filesystem_class(**options), root.rstrip("/")

    @property
    def filesystem(self) -> FileSystem:
        return self._filesystem_and_root[0]

    @property
    def root(self) -> str:
        return self._filesystem_and_root[1]

    @property
    def location_options(self) -> dict[str, str]:
        """The options that locate it, without its secrets."""
        return {name: self.options[name] for name in LOCATION_OPTIONS if name in self.options}

    def has_object(self, md5: str) -> bool:
        """Return whether `dvc push` has stored the object with hash `md5`."""
        with self.translate_errors():
            return self.filesystem.exists(get_object_path(self.root, md5))

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise a failure of the remote as `RemoteError`."""
        try:
            yield
        except Exception as error:  # each kind of remote raises its own library's exceptions
            if isinstance(error, PlantlabError) or is_disk_full(error):
                raise
            cause = " ".join(format_error(error).split())
            raise RemoteError(f"The DVC remote '{self.name}' cannot be used ({cause})") from error


@dataclass(frozen=True)
class DvcConfig:
    """The parts of DVC's configuration that reconciliation needs."""

    cache_directory: Path
    default_remote: DvcRemote | None  # a DVC project that predates the workspace may have none
    local_remote: DvcRemote  # `.plantlab/remote`

    @property
    def archive_remotes(self) -> list[DvcRemote]:
        """The remotes that may hold dataset archives, the preferred one first."""
        remote = self.default_remote
        if not remote or remote == self.local_remote or remote.url.startswith(UNLISTABLE_SCHEMES):
            return [self.local_remote]
        return [remote, self.local_remote]


def load_dvc_config(workspace: Workspace) -> DvcConfig:
    """Read the workspace's DVC configuration, without starting a DVC process."""
    dvc_directory = workspace.root / ".dvc"
    try:
        config = Config(str(dvc_directory))
        name = config["core"].get("remote")
        options = get_fs_config(config, name=name) if name else None
    except DvcException as error:
        raise PlantlabError(f"DVC's settings are invalid ({error}); see `dvc config`.") from error
    local_url = str(workspace.get_state_directory("remote"))
    return DvcConfig(
        cache_directory=Path(config["cache"].get("dir") or dvc_directory / "cache"),
        default_remote=DvcRemote(name, options["url"], options) if options else None,
        local_remote=DvcRemote("local", local_url, {"url": local_url}),
    )
