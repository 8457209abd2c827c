"""`data.source`: its annotation files, and what a bare `data add` does when it is absent."""

import shutil
import subprocess

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.config.loader import load_settings
from tasks.pipeline.preflight import resolve_data_source
from tests.support.workspace_driver import WorkspaceDriver, write_images

IMAGE_PATHS = ("healthy/1.jpg", "rust/2.jpg")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return WorkspaceDriver(tmp_path / "workspace", monkeypatch)


def add_configured_source(driver, source):
    driver.set_data_config(f"{{source: {source}}}")
    directory = write_images((driver.root / source).resolve(), *IMAGE_PATHS)
    driver.run("data", "add")
    return directory


def run_git(driver, *arguments):
    subprocess.run(["git", *arguments], cwd=driver.root, check=True, capture_output=True)


@pytest.mark.parametrize("source", ["photos", "raw/leaves", "../leaves"])
def test_moved_source_is_an_error_until_the_setting_follows(driver, tmp_path, source):
    add_configured_source(driver, source).rename(tmp_path / "moved")
    with pytest.raises(PlantlabError, match=r"data\.source is .*does not exist"):
        driver.run("data", "add")
    for new_source in ("../moved", "null"):
        driver.set_data_config(f"{{source: {new_source}}}")
        driver.run("data", "add")
    assert len(driver.get_records()) == 2


def test_unset_source_is_skipped_but_a_mistyped_one_is_not(driver):
    driver.add_first_version()
    driver.run("data", "add")
    driver.set_data_config("{source: phtos}")
    with pytest.raises(PlantlabError, match="phtos, which does not exist"):
        driver.run("data", "add")


def test_source_that_git_clean_removed_is_skipped(driver):
    directory = add_configured_source(driver, "photos")
    run_git(driver, "init")
    run_git(driver, "add", "params.yaml", "dvc.yaml", ".gitignore", ".dvc")
    run_git(driver, "clean", "-xfd")
    assert not directory.exists()
    driver.run("data", "add")
    assert len(driver.get_records()) == 2


@pytest.mark.parametrize("source", ["photos", "raw/leaves", "../leaves"])
def test_source_that_a_clone_never_had_is_skipped(driver, tmp_path, monkeypatch, source):
    add_configured_source(driver, source)
    clone = WorkspaceDriver(tmp_path / "elsewhere/clone", monkeypatch)
    shutil.copy(driver.workspace.params_path, clone.workspace.params_path)
    shutil.copytree(driver.workspace.dataset_directory, clone.workspace.dataset_directory)
    clone.run("data", "add")
    assert len(clone.get_records()) == 2


def test_annotation_files_apply_however_the_source_is_named(driver, tmp_path):
    directory = write_images(driver.root / "photos", "north/1.jpg", "south/2.jpg")
    (driver.root / "labels.csv").write_text("file,label\n1.jpg,rust\n2.jpg,healthy\n")
    (driver.root / "ids.csv").write_text("file,leaf\n1.jpg,7\n2.jpg,8\n")
    driver.set_data_config("{labels: labels.csv, groups: ids.csv}")
    (tmp_path / "link").symlink_to(directory)
    driver.run("data", "add", "../link/")
    assert driver.get_labels() == {"north/1.jpg": "rust", "south/2.jpg": "healthy"}
    assert all(record.leaf_ids for record in driver.get_records())

    settings = load_settings(driver.workspace.params_path)
    request = resolve_data_source(driver.workspace, settings, str(directory))
    assert (request.labels, request.groups) == (
        f"{driver.root}/labels.csv",
        f"{driver.root}/ids.csv",
    )
    assert resolve_data_source(driver.workspace, settings, str(tmp_path)).labels is None
