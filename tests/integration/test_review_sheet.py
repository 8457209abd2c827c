"""A review sheet is accepted wherever it is saved, and its ids never change."""

import csv
import shutil

import pytest
from openpyxl import Workbook

from plantmodels.common.errors import PlantlabError
from tests.support.workspace_driver import WorkspaceDriver, write_images

QUEUED_PATHS = ("=1.jpg", "DCIM/2.jpg", "叶/3.jpg")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    driver.add_first_version()
    write_images(driver.inbox_directory, *QUEUED_PATHS)
    driver.poll_inbox()
    shutil.rmtree(driver.inbox_directory)
    driver.inbox_directory.mkdir()
    return driver


def fill_sheet(driver, *labels):
    rows = driver.read_review_sheet()
    return [row | {"label": label} for row, label in zip(rows, labels, strict=True)]


def save_csv(path, rows, columns=None, delimiter=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.DictWriter(
            file, columns or rows[0], delimiter=delimiter, extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows(rows)
    return path


def save_workbook(path, rows):
    workbook = Workbook()
    for row in (list(rows[0]), *(list(row.values()) for row in reversed(rows))):
        workbook.active.append(row)
    workbook.save(path.with_suffix(".xlsx"))
    return path.with_suffix(".xlsx")


SAVE_FUNCTIONS = {
    "csv": save_csv,
    "workbook": save_workbook,
    "lossy-encoding": lambda path, rows: save_csv(path, rows, delimiter=";", encoding="cp1252"),
    "ids-only": lambda path, rows: save_csv(path, rows, columns=["label", "review_id"]),
}


def get_field_labels(driver):
    return {
        record.path: record.label for record in driver.get_records() if record.domain == "field"
    }


@pytest.mark.parametrize("route", ["command", "inbox"])
@pytest.mark.parametrize("file_format", SAVE_FUNCTIONS)
def test_filled_sheet_labels_its_images(driver, tmp_path, route, file_format):
    directory = driver.inbox_directory if route == "inbox" else tmp_path
    rows = fill_sheet(driver, "Rust", "", "healthy")
    sheet_path = SAVE_FUNCTIONS[file_format](directory / "Anna's copy (1).csv", rows)
    if route == "inbox":
        assert driver.poll_inbox().get_unusable_files() == {}
        assert driver.poll_inbox().list_labeled_images() == []
    else:
        driver.run("data", "add", "--labels", sheet_path)
    assert get_field_labels(driver) == {"=1.jpg": "rust", "叶/3.jpg": "healthy"}
    assert driver.read_review_sheet() == [rows[1]]


def test_ids_and_row_order_survive_later_polls(driver, tmp_path):
    downloaded = fill_sheet(driver, "", "rust", "")
    earlier_rows = driver.read_review_sheet()
    write_images(driver.inbox_directory, "0.jpg")
    shutil.copy(write_images(tmp_path, "2.jpg") / "2.jpg", driver.inbox_directory / "=1.jpg")
    driver.poll_inbox()
    rows = driver.read_review_sheet()
    assert (rows[:3], len({row["review_id"] for row in rows})) == (earlier_rows, 5)
    page = (driver.workspace.review_directory / "review-queue.html").read_text()
    assert all(row["review_id"] in page for row in rows)
    driver.run("data", "add", "--labels", save_csv(tmp_path / "old.csv", downloaded))
    assert get_field_labels(driver) == {"DCIM/2.jpg": "rust"}


def test_undeclared_cells_stay_in_the_queue(driver, tmp_path):
    sheet_path = save_csv(tmp_path / "a.csv", fill_sheet(driver, "not sure", "rust", "scab"))
    driver.run("data", "add", "--labels", sheet_path)
    assert get_field_labels(driver) == {"DCIM/2.jpg": "rust"}
    driver.run("data", "accept", "scab")
    assert get_field_labels(driver) == {"DCIM/2.jpg": "rust", "叶/3.jpg": "scab"}
    assert len(driver.read_review_sheet()) == 1


def test_corrected_sheet_relabels(driver, tmp_path):
    rows = fill_sheet(driver, "rust", "", "")
    for label in ("rust", "healthy"):
        rows[0]["label"] = label
        driver.run("data", "add", "--labels", save_csv(tmp_path / "a.csv", rows))
    assert get_field_labels(driver) == {"=1.jpg": "healthy"}


def test_empty_sheet_is_refused_without_suggesting_a_column(driver):
    with pytest.raises(PlantlabError, match="no label filled in") as error:
        driver.run("data", "add", "--labels", "review/to-label-1.csv")
    assert "--label-column" not in str(error.value)


def test_partly_sorted_sheet_is_refused(driver, tmp_path):
    rows = fill_sheet(driver, "", "rust", "healthy")
    rows[1]["path"], rows[2]["path"] = rows[2]["path"], rows[1]["path"]
    with pytest.raises(PlantlabError, match="only some columns"):
        driver.run("data", "add", "--labels", save_csv(tmp_path / "a.csv", rows))


def test_sheet_of_another_workspace_is_refused(driver, tmp_path):
    rows = [{"path": "DCIM/2.jpg", "label": "rust", "review_id": "r2-0123456789"}]
    with pytest.raises(PlantlabError, match="workspace that wrote it"):
        driver.run("data", "add", "--labels", save_csv(tmp_path / "a.csv", rows))


def test_conflicting_sheets_in_the_inbox_label_only_where_they_agree(driver):
    save_csv(driver.inbox_directory / "anna.csv", fill_sheet(driver, "rust", "rust", ""))
    save_csv(driver.inbox_directory / "ben.csv", fill_sheet(driver, "rust", "healthy", ""))
    assert list(driver.poll_inbox().get_unusable_files().values()) == [
        "two sheets label it rust and healthy"
    ]
    assert get_field_labels(driver) == {"=1.jpg": "rust"}


def test_similar_ids_do_not_make_a_review_sheet(driver):
    write_images(driver.inbox_directory, "9.jpg")
    rows = [{"file": "9.jpg", "label": "rust", "visit": "R1-2027010509"}]
    save_csv(driver.inbox_directory / "labels.csv", rows)
    driver.poll_inbox()
    assert get_field_labels(driver) == {"9.jpg": "rust"}
