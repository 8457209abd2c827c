"""A workspace that release 0.4.0 wrote, with dataset format 2 and no archive.

`leaves` has three versions, of which `committed.lock` records the first. `other.lock` records
another clone's second version, whose files are in the same remote. The CSV files are the output of
`plantlab data list` in each clone.
"""

import csv
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support.dataset_harness import DatasetHarness, write_images

VERSION_IDS = ["304e5d6e78bb", "0faa022ef557", "595c93ea3cbc"]
OTHER_VERSION_ID = "d8271f34bc96"


@pytest.fixture
def harness(tmp_path):
    with tarfile.open(Path(__file__).with_name("workspace-0.4.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    harness = DatasetHarness(tmp_path / "leaves")
    harness.run_git("init")
    return harness


def read_expected_rows(path):
    rows = csv.DictReader(path.read_text().splitlines())
    return {row["sha256"]: (row["path"], row["label"], row["split"]) for row in rows}


def summarize_records(manifest):
    return {record.sha256: (record.path, record.label, record.split) for record in manifest.records}


def test_first_command_protects_uncommitted_versions(harness, tmp_path):
    latest_lock = (harness.root / "dvc.lock").read_text()
    shutil.copy(tmp_path / "committed.lock", harness.root / "dvc.lock")
    harness.commit_to_git()
    (harness.root / "dvc.lock").write_text(latest_lock)
    assert harness.list_version_ids() == VERSION_IDS

    harness.run_git("checkout", "--", ".")
    harness.run_git("clean", "-xfd")
    harness.run_dvc("gc", "--workspace", "--cloud", "--force")
    harness.run_dvc("pull")

    assert harness.list_version_ids() == VERSION_IDS
    assert summarize_records(harness.read_latest()) == read_expected_rows(tmp_path / "leaves.csv")
    assert [file.path for file in harness.store.list_rejected_files()] == ["rust/empty.jpg"]
    harness.assert_versions_are_intact(map(harness.store.load_manifest, VERSION_IDS))


def test_unrelated_dataset_on_another_branch_stays_apart(harness, tmp_path):
    lock_path = harness.root / "dvc.lock"
    original_lock = lock_path.read_text()
    other = DatasetHarness.create(tmp_path / "maize", harness.root / ".plantlab/remote")
    other_version = other.add_source(write_images(tmp_path / "photos", seed=0))

    shutil.copy(other.root / "dvc.lock", lock_path)
    assert harness.list_version_ids() == [other_version.id]
    lock_path.write_text(original_lock)
    assert harness.list_version_ids() == VERSION_IDS


def test_diverged_clones_merge(harness, tmp_path):
    shutil.copy(tmp_path / "other.lock", harness.root / "dvc.lock")

    assert harness.list_version_ids()[:-1] == [*VERSION_IDS, OTHER_VERSION_ID]
    expected = read_expected_rows(tmp_path / "other.csv")
    expected |= read_expected_rows(tmp_path / "leaves.csv")
    assert summarize_records(harness.read_latest()) == expected
    harness.assert_versions_are_intact([harness.read_latest()])


def test_fresh_clone_finds_versions_after_its_lock_file(harness, tmp_path):
    shutil.move(harness.root / ".plantlab/remote", tmp_path / "remote")
    harness.run_dvc("remote", "add", "--default", "team", str(tmp_path / "remote"))
    shutil.copy(tmp_path / "committed.lock", harness.root / "dvc.lock")
    harness.commit_to_git()
    harness.read_latest()

    assert harness.create_clone(tmp_path / "clone").list_version_ids() == VERSION_IDS
