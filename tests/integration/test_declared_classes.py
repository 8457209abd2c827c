"""A class exists only once a person declares it; until then its images wait in the queue."""

import csv
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.config.loader import load_settings
from tasks.datasets.ingestion_state import IngestionState
from tasks.datasets.review.queue import ReviewQueue
from tasks.pipeline.preflight import check_source
from tasks.retraining import inbox_ingestion
from tests.support.workspace_driver import WorkspaceDriver, write_images

FIRST_LABELS = {"healthy/0.jpg": "healthy", "rust/0.jpg": "rust"}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return WorkspaceDriver(tmp_path / "workspace", monkeypatch)


def list_queued_paths(driver):
    return sorted(row["path"] for row in driver.read_review_sheet())


def empty_inbox(driver):
    shutil.rmtree(driver.inbox_directory)


@pytest.fixture
def source_with_held_images(driver, tmp_path):
    """A source that was added with one declared and two undeclared class names."""
    driver.add_first_version()
    source = write_images(tmp_path / "more", "rust/1.jpg", "test/scab/2.jpg", "Nakuru/3.jpg")
    (tmp_path / "ids.csv").write_text("path,leaf\nrust/1.jpg,4\ntest/scab/2.jpg,7\n")
    driver.run("data", "add", source, "--domain", "field", "--groups", tmp_path / "ids.csv")
    return source


@pytest.mark.usefixtures("source_with_held_images")
def test_undeclared_classes_are_held_and_listed(driver, capsys):
    assert driver.get_labels() == FIRST_LABELS | {"rust/1.jpg": "rust"}
    assert list_queued_paths(driver) == ["Nakuru/3.jpg", "test/scab/2.jpg"]
    capsys.readouterr()
    driver.run("data", "classes")
    assert list(csv.reader(capsys.readouterr().out.splitlines()))[1:] == [
        ["healthy", "declared", "1"],
        ["rust", "declared", "2"],
        ["Nakuru", "held", "1"],
        ["scab", "held", "1"],
    ]


@pytest.mark.usefixtures("source_with_held_images")
def test_accepting_a_misspelled_class_is_refused(driver):
    with pytest.raises(PlantlabError, match=r"'scabb'.*did you mean 'scab'"):
        driver.run("data", "accept", "scabb")


def test_accepted_class_keeps_its_annotations_after_its_source_is_deleted(
    driver, source_with_held_images
):
    shutil.rmtree(source_with_held_images)
    driver.run("data", "accept", "scab")
    (record,) = [record for record in driver.get_records() if record.label == "scab"]
    assert (record.origin, record.path) == (str(source_with_held_images), "test/scab/2.jpg")
    assert (record.domain, record.split, len(record.leaf_ids)) == ("field", "test", 1)
    assert list_queued_paths(driver) == ["Nakuru/3.jpg"]


def test_source_of_held_images_only_fails_with_them_queued(driver, tmp_path):
    driver.add_first_version()
    source = write_images(tmp_path / "more", "scab/1.jpg", "healhty/2.jpg")
    with pytest.raises(PlantlabError, match=r"'healhty' \(1, close to the class 'healthy'"):
        driver.run("data", "add", source)
    assert list_queued_paths(driver) == ["healhty/2.jpg", "scab/1.jpg"]
    driver.run("data", "add", source, "--accept-class", "scab")
    assert driver.get_labels() == FIRST_LABELS | {"scab/1.jpg": "scab"}
    assert list_queued_paths(driver) == ["healhty/2.jpg"]


@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize("data_section", ["{classes: [Scab]}", "{aliases: {scab: Scab}}"])
def test_inbox_class_waits_for_its_declaration(driver, data_section, is_emptied):
    driver.add_first_version()
    paths = ["Nakuru-farm/1.jpg", "north/2026/scab/2.jpg", "scab/day 1/3.jpg"]
    write_images(driver.inbox_directory, *paths, "north/2026/rust/4.jpg")
    driver.poll_inbox()
    assert driver.get_manifest().classes == ["healthy", "rust"]
    assert list_queued_paths(driver) == paths

    if is_emptied:
        empty_inbox(driver)
    driver.set_data_config(data_section)
    with ExitStack() as exit_stack:
        inbox = driver.scan_inbox(exit_stack)
        assert (len(inbox.list_labeled_images()), inbox.has_labels_for_queue()) == (2, True)
    driver.poll_inbox()
    assert {
        (record.path, record.domain) for record in driver.get_records() if record.label == "Scab"
    } == {(path, "field") for path in paths[1:]}
    assert list_queued_paths(driver) == paths[:1]
    assert driver.poll_inbox().list_labeled_images() == []


def test_inbox_declares_no_class_of_a_first_version(driver, tmp_path):
    source = write_images(tmp_path / "batch", "healthy/1.jpg", "rust/2.jpg", "Kisumu/3.jpg")
    shutil.make_archive(driver.inbox_directory / "batch", "zip", source)
    driver.poll_inbox()
    assert driver.get_records() == []
    empty_inbox(driver)
    driver.run("data", "accept", "healthy", "rust")
    assert driver.get_labels() == {"healthy/1.jpg": "healthy", "rust/2.jpg": "rust"}
    assert all(
        record.origin.startswith(str(driver.inbox_directory)) for record in driver.get_records()
    )


def test_images_held_at_one_path_are_all_kept(driver, tmp_path):
    driver.add_first_version()
    for batch in ("monday", "tuesday"):
        source = write_images(tmp_path / batch, "scab/IMG_1.jpg")
        shutil.copytree(source, driver.inbox_directory, dirs_exist_ok=True)
        driver.poll_inbox()
        empty_inbox(driver)
    driver.run("data", "accept", "scab")
    assert sum(record.label == "scab" for record in driver.get_records()) == 2


def test_batch_held_as_mislabeled_is_not_released_by_an_addition(driver):
    first_source = driver.add_first_version()
    write_images(driver.inbox_directory, "scab/1.jpg")
    driver.poll_inbox()
    driver.set_data_config("{classes: [scab]}")
    with ExitStack() as exit_stack:
        inbox = driver.scan_inbox(exit_stack)
        inbox.hold_images(inbox.list_labeled_images(), "swapped")
    driver.run("data", "add", first_source)
    assert driver.get_labels() == FIRST_LABELS


def test_removed_class_is_undeclared_until_restored(driver, tmp_path):
    source = write_images(tmp_path / "photos", "healthy/0.jpg", "rust/0.jpg", "Nakuru/0.jpg")
    driver.run("data", "add", source)
    driver.run("data", "remove", "--class", "Nakuru")
    driver.run("data", "add", write_images(source, "Nakuru/1.jpg"))
    assert (driver.get_labels(), list_queued_paths(driver)) == (FIRST_LABELS, ["Nakuru/1.jpg"])
    driver.run("data", "add", source, "--restore")
    assert sum(record.label == "Nakuru" for record in driver.get_records()) == 2


def test_first_version_of_one_class_is_refused_unless_declared(driver, tmp_path):
    source = write_images(tmp_path / "photos", "rust/1.jpg", "no_label/2.jpg")
    with pytest.raises(PlantlabError, match=r"only one class \(rust\) besides the held 'no_label'"):
        driver.run("data", "add", source)
    assert driver.get_records() == []
    driver.set_data_config("{classes: [rust, healthy]}")
    driver.run("data", "add", source)
    assert driver.get_labels() == {"rust/1.jpg": "rust"}


def test_sweep_does_not_count_a_held_class(driver, tmp_path):
    driver.set_data_config("{classes: [rust, healthy]}")
    source = write_images(tmp_path / "photos", "rust/1.jpg", "Nakuru/2.jpg")
    with pytest.raises(PlantlabError, match="only one class"):
        check_source(driver.workspace, load_settings(driver.workspace.params_path), str(source))


@pytest.mark.parametrize("route", ["add", "add-column", "relabel", "relabel-column", "inbox"])
def test_predictions_are_never_labels(driver, route):
    source = write_images(driver.inbox_directory, "north/1.jpg")
    driver.add_first_version()
    image_path = "rust/0.jpg" if route.startswith("relabel") else "north/1.jpg"
    sheet_path = source / "predictions.csv"
    sheet_path.write_text(f"path,label,confidence,status,error\n{image_path},healthy,0.9312,ok,\n")
    if route == "inbox":
        assert "a model's predictions" in " ".join(
            driver.poll_inbox().get_unusable_files().values()
        )
    else:
        command = ["relabel"] if route.startswith("relabel") else ["add", source]
        options = ["--label-column", "label"] if route.endswith("column") else []
        with pytest.raises(PlantlabError, match="a model's predictions"):
            driver.run("data", *command, "--labels", sheet_path, *options)
    assert driver.get_labels() == FIRST_LABELS


def test_ingestion_state_is_unchanged_until_the_version_is_pushed(driver, monkeypatch):
    open_transaction = inbox_ingestion.open_dataset_transaction

    @contextmanager
    def fail_on_exit(workspace):
        with open_transaction(workspace) as transaction:
            yield transaction
        raise PlantlabError("push failed")

    driver.add_first_version()
    write_images(driver.inbox_directory, "rust/1.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(inbox_ingestion, "open_dataset_transaction", fail_on_exit)
        with pytest.raises(PlantlabError, match="push failed"):
            driver.poll_inbox()
    assert IngestionState.load(driver.workspace).fingerprints == {}
    driver.poll_inbox()
    assert len(IngestionState.load(driver.workspace).fingerprints) == 1


def test_files_that_the_dataset_or_queue_lacks_are_read_again(driver, tmp_path, monkeypatch):
    inbox_directory = write_images(tmp_path / "inbox", "rust/1.jpg", "scab/2.jpg", "3.jpg")
    shutil.make_archive(inbox_directory / "b", "zip", write_images(tmp_path / "b", "rust/4.jpg"))
    params = f"retrain: {{settle: 0, inbox: {inbox_directory}}}\ndata: {{classes: [rust]}}\n"
    driver.workspace.params_path.write_text(params)
    driver.poll_inbox()

    # This workspace has the ingestion state, and neither the dataset nor the queue's copies.
    restored = WorkspaceDriver(tmp_path / "restored", monkeypatch)
    restored.workspace.params_path.write_text(params)
    shutil.copytree(
        driver.workspace.get_state_directory("retraining"),
        restored.workspace.get_state_directory("retraining"),
        dirs_exist_ok=True,
    )
    restored.poll_inbox()
    assert restored.get_labels() == {"rust/1.jpg": "rust", "rust/4.jpg": "rust"}
    assert len(ReviewQueue(restored.workspace).get_pending(restored.get_manifest())) == 2


def test_typed_label_declares_a_class_and_a_cell_does_not(driver, tmp_path):
    driver.add_first_version()
    sheet_path = tmp_path / "corrections.csv"
    sheet_path.write_text("path,label\nrust/0.jpg,rust severe\nhealthy/0.jpg,#REF!\n")
    with pytest.raises(PlantlabError, match="'#REF!', 'rust severe'"):
        driver.run("data", "relabel", "--labels", sheet_path)
    assert driver.get_labels() == FIRST_LABELS

    driver.set_data_config("{classes: [rust severe]}")
    sheet_path.write_text("path,label\nrust/0.jpg,rust severe\n")
    driver.run("data", "relabel", "--labels", sheet_path)
    driver.run("data", "relabel", "healthy/0.jpg", "--to", "mildew")
    assert driver.get_manifest().classes == ["mildew", "rust severe"]
