"""The HTTP interface of `plantlab review`: its guards, its validation and its previews."""

import io

import httpx
import pytest
from PIL import ExifTags, Image

from tasks.labeling.decisions import load_draft
from tasks.labeling.previews import encode_preview
from tests.support.images import create_textured_image, encode_image
from tests.support.labeling import LabelingDriver, run_review_server

DISCARD = {"action": "discard", "labels": [], "base_label": ""}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return LabelingDriver(tmp_path / "workspace", monkeypatch)


@pytest.fixture
def client(driver):
    with (
        run_review_server(driver.session) as url,
        httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client,
    ):
        yield client


def test_only_the_page_itself_can_post(driver, client):
    body = {driver.find_hash("a.jpg"): {"expected": None, "decision": DISCARD}}
    refused_requests = [
        (client.base_url.join("/other/decisions"), {}, 403),
        ("decisions", {"Origin": "http://other.invalid"}, 403),
        ("decisions", {"Origin": "http://127.0.0.1"}, 403),  # another port
        ("decisions", {"Origin": "null"}, 403),
        ("decisions", {"Host": "other.invalid", "Origin": "http://other.invalid"}, 400),
        ("decisions", {"Content-Type": "text/plain"}, 415),
    ]
    for url, headers, status in refused_requests:
        assert client.post(url, json=body, headers=headers).status_code == status
    assert load_draft(driver.workspace).decisions == {}
    assert "frame-ancestors 'none'" in client.get("").headers["Content-Security-Policy"]
    assert client.post("decisions", json=body).status_code == 200
    assert len(load_draft(driver.workspace).decisions) == 1


def test_invalid_request_stores_nothing(driver, client):
    valid_change = {driver.find_hash("a.jpg"): {"expected": None, "decision": DISCARD}}
    invalid_changes = [
        (driver.find_hash("b.jpg"), DISCARD | {"action": "delete"}, 400),
        (driver.find_hash("b.jpg"), DISCARD | {"action": "label"}, 422),
        (driver.find_hash("b.jpg"), DISCARD | {"labels": ["rust"]}, 422),
        ("unknown", DISCARD, 409),
    ]
    for sha256, decision, status in invalid_changes:
        body = valid_change | {sha256: {"expected": None, "decision": decision}}
        assert client.post("decisions", json=body).status_code == status
    assert load_draft(driver.workspace).decisions == {}
    assert client.get("images/preview/unknown").status_code == 404


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF"])
def test_preview_is_upright_and_has_no_metadata(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "secret"
    options = {"exif": exif.tobytes(), "xmp": b"<gps>secret</gps>", "comment": "secret"}
    data = encode_image(create_textured_image((128, 64)), image_format, **options)

    preview = encode_preview(data, 100)

    image = Image.open(io.BytesIO(preview))
    assert (image.format, image.size) == ("JPEG", (50, 100))
    assert b"secret" in data
    assert b"secret" not in preview
    assert not image.getexif()
