"""The dataset's history: a directed acyclic graph of immutable, content-addressed commits."""

import hashlib
import heapq
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from plantmodels.common.files import validate_format_version

# A dataset is written in the lowest format that holds it, so that earlier releases can read it.
FORMAT_VERSION = 5  # adds several labels for an image, columns, crops and hold-out rules
FORMAT_WITH_REJECT_EXAMPLES = 4
FORMAT_WITHOUT_REJECT_EXAMPLES = 3


@dataclass(frozen=True)
class Commit:
    """One change to the dataset. It refers to its tables by their content hashes."""

    version_id: str
    created: str  # ISO 8601, in UTC
    image_count: int
    classes: tuple[str, ...]
    description: str
    manifest_table: str
    rejected_files_table: str = ""
    parents: tuple[str, ...] = ()  # the parent commits' keys
    format_version: int = FORMAT_WITHOUT_REJECT_EXAMPLES  # the lowest that can hold its manifest

    @property
    def key(self) -> str:
        """The content hash that identifies this commit."""
        # Excludes `rejected_files_table`, which formats 1 and 2 store for the latest commit only.
        content = [self.manifest_table, self.created, self.description, self.parents]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, as in `index.json`."""
        values = {
            "id": self.version_id,
            "created": self.created,
            "photos": self.image_count,
            "classes": list(self.classes),
            "change": self.description,
            "manifest": self.manifest_table,
            "set_aside": self.rejected_files_table,
            "parents": list(self.parents),
        }
        if self.format_version > FORMAT_WITHOUT_REJECT_EXAMPLES:
            values["format"] = self.format_version
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Commit":
        """Parse the stored form, in any format."""
        return cls(
            version_id=values["id"],
            created=values["created"],
            image_count=values["photos"],
            classes=tuple(values["classes"]),
            description=values.get("change", ""),
            manifest_table=values.get("manifest", values["id"]),  # format 1 has only the id
            rejected_files_table=values.get("set_aside", ""),
            parents=tuple(values.get("parents", ())),
            format_version=values.get("format", FORMAT_WITHOUT_REJECT_EXAMPLES),
        )


class DatasetIndex(NamedTuple):
    """The contents of `index.json`."""

    dataset_id: str  # empty until the first commit is archived
    commits: list[Commit]  # oldest first; the last descends from all the others


def read_index(path: Path) -> DatasetIndex:
    """Read the index file at `path`, in any format. A missing file has no commits."""
    if not path.exists():
        return DatasetIndex("", [])
    index = json.loads(path.read_text())
    validate_format_version(index["format"], FORMAT_VERSION, path)
    commits = [Commit.from_dict(values) for values in index["versions"]]
    if index["format"] < 3 and commits:  # a linear history, with one table of rejected files
        for position in range(1, len(commits)):
            parent_key = commits[position - 1].key
            commits[position] = replace(commits[position], parents=(parent_key,))
        commits[-1] = replace(commits[-1], rejected_files_table=index.get("set_aside", ""))
        return DatasetIndex(commits[0].key, commits)  # every clone derives the same id
    return DatasetIndex(index.get("dataset_id", ""), commits)


def format_index(dataset_id: str, commits: Iterable[Commit]) -> str:
    """Return the text of an index file in the lowest format that can hold `commits`."""
    sorted_commits = sort_commits(commits)
    versions = [commit.to_dict() for commit in sorted_commits]
    format_version = max(
        (commit.format_version for commit in sorted_commits), default=FORMAT_WITHOUT_REJECT_EXAMPLES
    )
    index = {"format": format_version, "dataset_id": dataset_id, "versions": versions}
    return json.dumps(index, indent=2)


def sort_commits(commits: Iterable[Commit]) -> list[Commit]:
    """Order `commits` by creation time, with parents before children regardless of clock skew."""
    commits_by_key = {commit.key: commit for commit in commits}
    sorter = TopologicalSorter({key: commit.parents for key, commit in commits_by_key.items()})
    sorter.prepare()
    ready: list[tuple[str, str]] = []
    sorted_commits = []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, (commits_by_key[key].created, key))
        _, key = heapq.heappop(ready)
        sorted_commits.append(commits_by_key[key])
        sorter.done(key)
    return sorted_commits


def find_heads(commits: Iterable[Commit]) -> list[Commit]:
    """Return the commits that have no child, oldest first. `commits` includes all ancestors."""
    sorted_commits = sort_commits(commits)
    parent_keys = {key for commit in sorted_commits for key in commit.parents}
    return [commit for commit in sorted_commits if commit.key not in parent_keys]


def find_ancestors(heads: Iterable[Commit], commits_by_key: Mapping[str, Commit]) -> set[Commit]:
    """Return `heads` and every commit that they descend from."""
    ancestors: set[Commit] = set()
    pending = list(heads)
    while pending:
        commit = pending.pop()
        if commit not in ancestors:
            ancestors.add(commit)
            pending += [commits_by_key[key] for key in commit.parents]
    return ancestors
