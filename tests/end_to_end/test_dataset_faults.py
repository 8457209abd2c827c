"""A full disk, a killed process and a second writer during `plantlab data add`."""

import os
import signal
import subprocess

import pytest

from tests.support.dataset_harness import DatasetHarness, write_images
from tests.support.waiting import wait_until

FIRST_IMAGE_COUNT = 6
SAMPLE_IMAGE_COUNT = 240


@pytest.fixture
def workspace(workspace_factory):
    """A workspace with one small version, whose classes include those of the sample."""

    def add_first_version(workspace):
        sample_classes = [path.name for path in workspace_factory.get_sample_directory().iterdir()]
        workspace.update_params({"data.classes": sorted(sample_classes)})
        source = write_images(workspace.root.parent / "first", 0, 3, sorted(sample_classes)[:2])
        workspace.run("data", "add", source)

    template = workspace_factory.get_or_build_template(
        "small-dataset", workspace_factory.create_empty, add_first_version
    )
    return workspace_factory.copy_workspace(template)


@pytest.fixture
def harness(workspace):
    return DatasetHarness(workspace.root)


def start_addition(workspace, source):
    return subprocess.Popen(
        ["plantlab", "data", "add", str(source)],
        cwd=workspace.root,
        env=workspace.build_environment(),
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def kill_addition_when(workspace, source, predicate):
    with start_addition(workspace, source) as process:
        wait_until(lambda: predicate() or process.poll() is not None, interval_seconds=0.002)
        assert process.poll() is None
        os.killpg(process.pid, signal.SIGKILL)


def add_with_file_size_limit(workspace, source):
    """The limit fails a write as a full disk does, in the middle of a shard."""
    script = 'ulimit -f 300; exec plantlab data add "$0"'
    return workspace.run_subprocess("bash", "-c", script, source, expect_failure=True)


def get_image_counts(harness):
    return [entry["photos"] for entry in harness.store.read_history()]


def list_temporary_files(harness):
    return list(harness.root.glob(".plantlab/incoming/*/*"))


def assert_dataset_is_pushed(harness):
    assert harness.is_pushed()
    assert not list(harness.root.glob(".plantlab/incoming/*"))


def test_full_disk_leaves_the_dataset_unchanged(workspace, harness, sample_directory):
    expected = harness.store.load_manifest()

    result = add_with_file_size_limit(workspace, sample_directory)

    (message,) = result.stderr.splitlines()
    assert "disk is full" in message
    assert harness.store.load_manifest() == expected


def test_kill_while_reading_leaves_the_dataset_unchanged(workspace, harness, sample_directory):
    expected = harness.store.load_manifest()

    kill_addition_when(workspace, sample_directory, lambda: list_temporary_files(harness))

    assert harness.read_latest() == expected
    harness.assert_versions_are_intact([expected])
    assert list_temporary_files(harness) == []


def test_push_is_completed_after_a_kill_and_a_full_disk(workspace, harness, sample_directory):
    kill_addition_when(workspace, sample_directory, lambda: len(get_image_counts(harness)) == 2)
    records = harness.store.load_manifest().records
    assert len(list(harness.store.read_images(records))) == FIRST_IMAGE_COUNT + SAMPLE_IMAGE_COUNT
    assert "disk is full" in add_with_file_size_limit(workspace, sample_directory).stderr

    workspace.run("data", "add", sample_directory)

    assert get_image_counts(harness) == [FIRST_IMAGE_COUNT, FIRST_IMAGE_COUNT + SAMPLE_IMAGE_COUNT]
    assert_dataset_is_pushed(harness)


def test_concurrent_writers_each_add_a_version(workspace, harness, tmp_path):
    classes = harness.store.load_manifest().classes
    sources = [write_images(tmp_path / f"batch{seed}", seed, 2, classes) for seed in (1, 2)]

    writers = [start_addition(workspace, source) for source in sources]

    assert [writer.wait() for writer in writers] == [0, 0]
    assert get_image_counts(harness) == [6, 10, 14]
    assert_dataset_is_pushed(harness)
