"""Select the artifact store of a flow. Only the driver imports this module."""

import logging

from plantmodels.common.errors import PlantlabError
from plantmodels.data.cache import PixelCache
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.storage import dvc
from tasks.storage.artifact_store import ArtifactStore, LocalArtifactStore

logger = logging.getLogger(__name__)


def open_pixel_cache(workspace: Workspace) -> PixelCache:
    """Return the cache of decoded images for the workspace's dataset."""
    store = DatasetStore(workspace.dataset_directory)
    return PixelCache(store, workspace.get_state_directory("pixels"))


def open_artifact_store(
    workspace: Workspace, workspace_name: str, has_remote_nodes: bool
) -> ArtifactStore:
    """Return the default DVC remote if `has_remote_nodes` and it is on S3; else the workspace.

    Pushes the dataset in `dvc.lock` if the S3 remote lacks it.
    """
    local_store = LocalArtifactStore(
        open_pixel_cache(workspace), workspace.get_state_directory("flows").parent
    )
    remote_options = dvc.get_s3_remote_options(workspace) if has_remote_nodes else None
    if not remote_options:
        return local_store

    from tasks.storage.aws_profile import add_profile_location  # these two load boto3
    from tasks.storage.s3_artifact_store import UNSUPPORTED_OPTIONS, S3ArtifactStore

    unsupported_options = [name for name in remote_options if name.startswith(UNSUPPORTED_OPTIONS)]
    if unsupported_options:
        logger.warning(
            "Nodes cannot use a DVC remote that has %s, so they read the workspace.",
            unsupported_options[0],
        )
        return local_store

    remote_options = add_profile_location(remote_options)
    listing_md5 = dvc.read_lock_entry(workspace).get("md5", "")
    s3_store = S3ArtifactStore(remote_options["url"], workspace_name, tuple(remote_options.items()))
    s3_store = s3_store.with_dataset(listing_md5)
    if not s3_store.dataset_md5s:  # `dvc repro` does not push
        dvc.push_dataset(workspace)
        s3_store = s3_store.with_dataset(listing_md5)
    if not s3_store.dataset_md5s:
        raise PlantlabError(
            f"The dataset in dvc.lock ({listing_md5}) is not in {s3_store.location}, where the "
            "cluster reads it; use a remote that is not version-aware, and run `dvc push`."
        )
    return s3_store
