"""`plantlab retrain` on a local inbox, in the cases where it trains nothing."""

import csv
import socket
from types import SimpleNamespace

import pytest

from tests.support.flow_state import load_last_poll
from tests.support.synthetic_uploads import HEALTHY, YELLOW_PATCHES, upload_images


def count_dataset_versions(workspace):
    return len(workspace.read_table("data", "versions"))


def test_empty_inbox_has_nothing_new(workspace_with_champion):
    workspace_with_champion.run("retrain")

    assert load_last_poll(workspace_with_champion.root)["outcome"] == "nothing-new"


def test_files_that_may_still_be_uploading_are_not_read(workspace_with_champion):
    upload_images(workspace_with_champion, f"2027-01-02/{HEALTHY}", HEALTHY, 7)

    workspace_with_champion.run("retrain", "--set=retrain.settle=1h")

    poll = load_last_poll(workspace_with_champion.root)
    assert poll["outcome"] == "nothing-new"
    assert [note for note in poll["notes"] if "7 files" in note]


def test_fewer_images_than_min_photos_wait_without_starting_ray(workspace_with_champion):
    workspace = workspace_with_champion
    upload_images(workspace, f"2027-01-02/{HEALTHY}", HEALTHY, 7)

    workspace.run("retrain")

    poll = load_last_poll(workspace.root)
    assert poll["outcome"] == "too-few"
    assert poll["message"].startswith("7 ")
    assert "too-few" in workspace.run("status").stdout
    assert count_dataset_versions(workspace) == 1
    assert not (workspace.root / ".plantlab/ray").exists()


def test_unreachable_registry_fails_the_poll_without_revealing_a_password(workspace_with_champion):
    workspace = workspace_with_champion
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        port = closed_socket.getsockname()[1]
        result = workspace.run(
            "retrain",
            "--force",
            expect_failure=True,
            MLFLOW_TRACKING_URI=f"http://user:secret@127.0.0.1:{port}",
            MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
        )

    poll = load_last_poll(workspace.root)
    assert poll["outcome"] == "failed"
    assert "registry" in poll["message"]
    assert poll["message"].rstrip(".") in workspace.run("status").stdout
    assert "secret" not in result.stderr + poll["message"]


@pytest.fixture(scope="module")
def screened(workspace_factory):
    """Two polls of 60 images whose two labels are swapped, and of 6 unlabeled images."""
    workspace = workspace_factory.create_with_champion()
    upload_images(workspace, f"2027-01-03/{HEALTHY}", YELLOW_PATCHES, 30)
    upload_images(workspace, f"2027-01-03/{YELLOW_PATCHES}", HEALTHY, 30)
    upload_images(workspace, "DCIM/100CANON", YELLOW_PATCHES, 6)
    workspace.run("retrain")
    first_poll = load_last_poll(workspace.root)
    workspace.run("retrain")
    return SimpleNamespace(
        workspace=workspace, first_poll=first_poll, second_poll=load_last_poll(workspace.root)
    )


def test_batch_with_swapped_labels_is_held(screened):
    poll = screened.first_poll

    assert poll["outcome"] == "held"
    assert [note for note in poll["notes"] if HEALTHY in note and YELLOW_PATCHES in note]
    assert count_dataset_versions(screened.workspace) == 1
    assert not (screened.workspace.root / ".plantlab/ray").exists()


def test_images_like_the_training_set_show_no_drift(screened):
    assert screened.first_poll["drift"]["message"].startswith("No drift")


def test_held_batch_stays_held_at_the_next_poll(screened):
    assert screened.second_poll["outcome"] == "nothing-new"
    assert [note for note in screened.second_poll["notes"] if note.startswith("60 ")]


def test_unlabeled_images_are_queued_for_review(screened):
    review_directory = screened.workspace.root / "review"

    rows = read_csv_rows(review_directory / "to-label-1.csv")

    assert [row[1] for row in rows[1:]] == [""] * 6
    assert "6 photos to label" in (review_directory / "review-queue.html").read_text()


def read_csv_rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


def test_only_the_labels_that_were_filled_in_are_added(screened, workspace_factory):
    workspace = workspace_factory.copy_workspace(screened.workspace)
    annotation_path = workspace.root / "review/to-label-1.csv"
    header, *rows = read_csv_rows(annotation_path)
    for row in rows[:2]:
        row[1] = YELLOW_PATCHES
    annotation_path.write_text("\n".join(",".join(row) for row in [header, *rows]))
    expected_content = annotation_path.read_bytes()

    workspace.run("data", "add", "--labels", "review/to-label-1.csv")
    workspace.run("retrain")

    added_rows = [row for row in workspace.read_table("data", "list") if row["domain"] == "field"]
    assert sorted(row["path"] for row in added_rows) == sorted(row[0] for row in rows[:2])
    assert annotation_path.read_bytes() == expected_content
    assert len(read_csv_rows(workspace.root / "review/to-label-2.csv")[1:]) == 4
