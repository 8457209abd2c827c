"""A dataset that holds an image which only an earlier decoder accepted."""

import shutil

from plantmodels.data.decoding import decoder
from plantmodels.data.store import DatasetStore
from plantmodels.data.thumbnails import create_thumbnail
from tests.support.images import create_textured_image, encode_image
from tests.support.workspace_driver import WorkspaceDriver, write_images


def test_next_add_excludes_stored_image_that_is_now_rejected(tmp_path, monkeypatch):
    driver = WorkspaceDriver(tmp_path / "workspace", monkeypatch)
    source = write_images(tmp_path / "source", "healthy/0.jpg", "rust/0.jpg")
    data = encode_image(create_textured_image(), "JPEG")
    (source / "rust/truncated.jpg").write_bytes(data[: len(data) * 3 // 4] + b"\xff\xd9")
    with monkeypatch.context() as earlier_decoder:
        earlier_decoder.setattr(decoder, "is_jpeg_scan_truncated", lambda data, image: False)
        driver.run("data", "add", source)
    shutil.rmtree(driver.workspace.get_state_directory("pixels"))
    store = DatasetStore(driver.workspace.dataset_directory)
    first_version = store.load_manifest()
    assert (
        len([create_thumbnail(store.read_image(record)) for record in first_version.records]) == 3
    )

    driver.run("data", "add", source)

    assert driver.get_labels().keys() == {"healthy/0.jpg", "rust/0.jpg"}
    (rejected_file,) = store.list_rejected_files()
    assert rejected_file.path == "rust/truncated.jpg"
    assert "truncated" in rejected_file.reason
    assert store.load_manifest(first_version.id) == first_version
