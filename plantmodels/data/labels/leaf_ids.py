"""Create and parse stored leaf ids, which have the form `<value>@<digest of its scope>`.

An id with no scope, from an earlier release or a public dataset, is global to the dataset.
"""

import hashlib
import re
from collections.abc import Sequence

from plantmodels.data.manifest import Manifest

# One plant may account for a small first batch, but rarely in several classes.
MAX_SINGLE_CLASS_GROUP_SIZE = 100
MAX_MIXED_CLASS_GROUP_SIZE = 20
COPY_ID_PREFIX = "COPY:"  # a user's ids are case-folded, so none begins like this


def create_scoped_id(value: str, scope: str) -> str:
    """Return an id that equals another only if both have the same `value` and `scope`."""
    return f"{value}@{hashlib.sha256(scope.encode()).hexdigest()[:10]}"


def create_copy_id(name: str, scope: str) -> str:
    """Return an id that links copies of one photo. Unlike a leaf's, it rules out no other link."""
    return create_scoped_id(COPY_ID_PREFIX + name, scope)


def is_copy_id(leaf_id: str) -> bool:
    """Return whether `create_copy_id` made `leaf_id`."""
    return leaf_id.startswith(COPY_ID_PREFIX)


def strip_scope(leaf_id: str) -> str:
    """Return the id as the annotation file gives it."""
    return re.sub(r"@[0-9a-f]{10}$", "", leaf_id)


def is_oversized_group(labels: Sequence[str], dataset_size: int) -> bool:
    """Return whether images with `labels` are too large a part of the dataset to share an id."""
    limit = MAX_MIXED_CLASS_GROUP_SIZE if len(set(labels)) > 1 else MAX_SINGLE_CLASS_GROUP_SIZE
    return len(labels) > max(limit, dataset_size / 4)


def list_paths_without_ids(manifest: Manifest, origin: str) -> set[str]:
    """Return the paths within `origin` of the stored images that have no id."""
    return {
        record.path
        for record in manifest.all_records
        if record.origin == origin and not record.leaf_ids
    }
