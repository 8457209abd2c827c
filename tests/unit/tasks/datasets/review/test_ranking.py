"""Ranking the review queue with a saved model."""

from plantmodels.inference.trained_model import TrainedModel
from tasks.datasets.review.queue import ReviewQueue
from tasks.datasets.review.ranking import rank_queue
from tests.support.inference import SAVED_MODEL_DIRECTORY
from tests.support.labeling import LabelingDriver
from tests.support.workspace_driver import write_images


def test_only_new_images_are_read_and_a_concurrent_discard_is_kept(tmp_path, monkeypatch):
    driver = LabelingDriver(tmp_path / "workspace", monkeypatch)
    model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    manifest = driver.get_manifest()
    rank_queue(ReviewQueue(driver.workspace), model, "1", manifest)
    write_images(driver.inbox_directory, "d.jpg", "damaged.jpg")
    queue = driver.poll_inbox().queue
    (queue.image_directory / "damaged.jpg").write_text("no image")
    read_paths = set()
    read_image = queue.read_image

    def record_read(sha256):
        read_paths.add(queue.entries[sha256].path)
        ReviewQueue(driver.workspace).set_discarded({driver.find_hash("a.jpg"): True})
        return read_image(sha256)

    queue.read_image = record_read
    rank_queue(queue, model, "1", manifest)

    queue = ReviewQueue(driver.workspace)
    entries = {entry.path: entry for entry in queue.entries.values()}
    assert read_paths == {"d.jpg", "damaged.jpg"}
    assert sorted(entry.rank for entry in entries.values()) == [1, 2, 3, 4, 5]
    assert entries["damaged.jpg"].rank == 5
    assert entries["d.jpg"].predicted_label in model.classes
    assert entries["a.jpg"].is_discarded
    assert queue.list_unranked_hashes("1", manifest) == []
    assert len(queue.list_unranked_hashes("2", manifest)) == 4
