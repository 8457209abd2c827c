import shutil
from dataclasses import replace

import pytest
from PIL import Image

from plantmodels.data import edits
from plantmodels.data.history import find_heads
from plantmodels.data.manifest import EXCLUDED, Manifest
from plantmodels.data.merge import create_merge_commit, merge_manifests
from tests.support.dataset_builder import (
    DatasetBuilder,
    count_labels,
    filter_by_label,
    write_noise_images,
)


class BranchBuilder:
    """Builds concurrent versions on one base, in one store."""

    def __init__(self, directory):
        self.dataset = DatasetBuilder(directory)
        self.base = self.dataset.add_source(write_noise_images(directory / "base", seed=0)).manifest
        self.base_commits = self.dataset.store.read_commits()

    def create_branch(self, directory, split=None):
        """Return the base plus the images in `directory`, all of them in `split` if given."""
        manifest = self.dataset.add_source(directory).manifest
        self.dataset.store.write_index(self.base_commits)
        return update_origin(manifest, directory, split=split) if split else manifest


@pytest.fixture
def branches(tmp_path):
    return BranchBuilder(tmp_path)


@pytest.fixture(params=["forward", "reversed"])
def merge_branches(request, branches):
    """A function that merges in either order, which must not affect these outcomes."""

    def merge_branches(*manifests):
        if request.param == "reversed":
            manifests = reversed(manifests)
        return merge_manifests(branches.base, *manifests, branches.dataset.cache)

    return merge_branches


@pytest.fixture
def north_directory(tmp_path):
    """A source with the one image `rust/north-rust-a.png`."""
    return write_noise_images(tmp_path / "north", seed=1, count_per_class=1, classes=["rust"])


def update_origin(manifest, directory, **changes):
    return Manifest.from_records(
        replace(record, **changes) if record.origin == str(directory) else record
        for record in manifest.all_records
    )


def test_independent_corrections_combine(branches, merge_branches):
    base = branches.base
    relabeled, removed = filter_by_label(base.records, "healthy")
    first = edits.relabel_images(base, {relabeled.sha256: "rust", removed.sha256: "rust"}, {})
    second = edits.remove_images(edits.move_to_domain(base, [relabeled], "field"), [removed])

    manifest, conflicts = merge_branches(first, second)

    assert conflicts == []
    assert replace(relabeled, label="rust", is_corrected=True, domain="field") in manifest.records
    assert [record.sha256 for record in manifest.removed_records] == [removed.sha256]


def test_corrections_persist_through_concurrent_addition_of_same_source(
    branches, merge_branches, tmp_path
):
    added = branches.create_branch(write_noise_images(tmp_path / "more", seed=1))
    removed, relabeled = [record for record in added.records if "more-rust" in record.path]
    corrected = edits.relabel_images(added, {relabeled.sha256: "mildew"}, {})
    corrected = edits.remove_images(corrected, [removed])
    assert merge_branches(corrected, added) == (corrected, [])


def test_class_rename_applies_to_concurrent_additions(branches, merge_branches, tmp_path):
    rust_records = filter_by_label(branches.base.records, "rust")
    labels = {record.sha256: "orange pustule" for record in rust_records}
    renamed = edits.relabel_images(branches.base, labels, {}, is_class_rename=True)
    added = branches.create_branch(write_noise_images(tmp_path / "more", seed=1))

    manifest, conflicts = merge_branches(renamed, added)

    assert count_labels(manifest) == {"healthy": 4, "mildew": 4, "orange pustule": 4}
    assert conflicts == []


def test_two_spellings_of_new_class_are_unified(branches, merge_branches, tmp_path):
    north = write_noise_images(tmp_path / "north", seed=1, classes=["Late blight"])
    south = write_noise_images(tmp_path / "south", seed=2, classes=["late_blight"])
    manifest, _ = merge_branches(branches.create_branch(north), branches.create_branch(south))
    assert sorted(count_labels(manifest).values()) == [2, 2, 2, 4]


def test_image_added_under_two_labels_is_removed(
    branches, merge_branches, north_directory, tmp_path
):
    shutil.copytree(north_directory / "rust", tmp_path / "south/mildew")

    manifest, [conflict] = merge_branches(
        branches.create_branch(north_directory), branches.create_branch(tmp_path / "south")
    )

    assert manifest.records == branches.base.records
    assert "mildew and rust" in conflict.reason


def test_image_in_two_splits_is_excluded_with_its_held_out_group(
    branches, merge_branches, north_directory, tmp_path
):
    south_directory = shutil.copytree(north_directory, tmp_path / "south")
    write_noise_images(south_directory, seed=2, count_per_class=1, classes=["rust"])
    first = branches.create_branch(north_directory, "train")
    second = branches.create_branch(south_directory, "test")
    second = update_origin(second, south_directory, group="leaf")

    manifest, conflicts = merge_branches(first, second)

    expected_paths = ["rust/north-rust-a.png", "rust/south-rust-a.png"]
    assert sorted(record.path for record in manifest.get_split(EXCLUDED)) == expected_paths
    assert [conflict.path for conflict in conflicts] == expected_paths


def test_near_duplicate_across_clones_is_excluded_from_test(
    branches, merge_branches, north_directory, tmp_path
):
    (tmp_path / "south/rust").mkdir(parents=True)
    image = Image.open(north_directory / "rust/north-rust-a.png")
    image.rotate(90).save(tmp_path / "south/rust/rotated.png")

    manifest, conflicts = merge_branches(
        branches.create_branch(north_directory, "train"),
        branches.create_branch(tmp_path / "south", "test"),
    )

    assert [record.path for record in manifest.get_split(EXCLUDED)] == ["rust/rotated.png"]
    assert [conflict.path for conflict in conflicts] == ["rust/rotated.png"]


def test_criss_cross_merge_keeps_later_corrections(branches):
    cache = branches.dataset.cache
    commits = list(branches.base_commits)
    healthy_records = filter_by_label(branches.base.records, "healthy")
    first_hash, second_hash = (record.sha256 for record in healthy_records)

    def commit_labels(labels, parents):
        manifest = edits.relabel_images(branches.base, labels, {"rust": "rust", "mildew": "mildew"})
        commits.append(cache.store.create_commit(manifest, "relabel", [], parents))
        return commits[-1]

    parents = [
        commit_labels({sha256: "rust"}, branches.base_commits)
        for sha256 in (first_hash, second_hash)
    ]
    commit_labels({first_hash: "mildew", second_hash: "rust"}, parents)
    commit_labels({first_hash: "rust", second_hash: "mildew"}, parents)
    commits_by_key = {commit.key: commit for commit in commits}

    merge_commit, conflicts = create_merge_commit(find_heads(commits), commits_by_key, cache)

    assert conflicts == []
    assert count_labels(cache.store.read_manifest(merge_commit)) == {"mildew": 4, "rust": 2}
    reversed_heads = find_heads(reversed(commits))
    assert create_merge_commit(reversed_heads, commits_by_key, cache)[0] == merge_commit
