"""The HTTP server's limits, timeouts and access rules, with a small model and no registry."""

import errno
import gc
import io
import os
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
from PIL import Image

from plantmodels.common.errors import PlantlabError
from plantmodels.data.decoding.decoder import UnreadableImageError, decode_square
from plantmodels.data.decoding.tiles import decode_tiled_image
from plantmodels.inference.trained_model import TrainedModel
from tasks.serving import access, app, uploads
from tasks.serving.reloader import LoadedModel
from tests.support.inference import SAVED_MODEL_DIRECTORY
from tests.support.serving import run_server
from tests.support.waiting import wait_until

REQUEST_HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000\r\n"
FORM_HEADER = b"Content-Type: multipart/form-data; boundary=x\r\n"


def encode_png(size):
    buffer = io.BytesIO()
    Image.new("L", (size, size), 90).save(buffer, "PNG")
    return buffer.getvalue()


SMALL_IMAGE = encode_png(64)
LARGE_IMAGE = encode_png(2100)


@pytest.fixture(scope="module")
def model():
    return TrainedModel.load(SAVED_MODEL_DIRECTORY)


@pytest.fixture
def client(model):
    with run_server(SimpleNamespace(current=LoadedModel("1", model, 1, 1))) as client:
        yield client


@pytest.fixture
def blocked_decoder(monkeypatch):
    """Block the decoding of `LARGE_IMAGE` until `release` is set."""
    state = SimpleNamespace(release=threading.Event(), start_count=0)

    def decode_when_released(data, spec):
        if data == LARGE_IMAGE:
            state.start_count += 1
            assert state.release.wait(60)
        return decode_tiled_image(data, spec)

    monkeypatch.setattr(app, "decode_tiled_image", decode_when_released)
    yield state
    state.release.set()


@contextmanager
def send_raw_request(client, data):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        connection.sendall(data)
        yield connection


def test_body_and_form_match_direct_prediction(client, model):
    data = SMALL_IMAGE + bytes(2 * uploads.MAX_BUFFERED_BYTES)  # large enough to spool to disk
    expected = model.predict_batch([decode_square(data, model.decode_spec)]).confidences[0]
    result = client.post("/predict?explain=true", content=data).json()
    assert result["confidence"] == pytest.approx(expected)
    assert result["explanation"].startswith("data:image/")
    assert client.post("/predict?explain=true", files={"photo": data}).json() == result


@pytest.mark.parametrize("data", [b"", b"not an image", LARGE_IMAGE[:2000]], ids=len)
def test_unreadable_upload_gets_422(client, data):
    response = client.post("/predict", content=data)
    assert response.status_code == 422
    assert response.json()["status"] == "unreadable"


def test_oversized_upload_gets_413(client):
    assert client.post("/predict", content=iter([bytes(2**20)] * 41)).status_code == 413


def test_untrusted_host_header_gets_400(client):
    assert client.get("/health", headers={"Host": "elsewhere.invalid"}).status_code == 400


def test_every_path_needs_the_token(model):
    reloader = SimpleNamespace(current=LoadedModel("1", model, 1, 1))
    token = access.generate_token()
    with run_server(reloader, token) as client:
        for prefix in ("", f"/{token[:-1]}", f"/{token}x", "/é", f"/x/{token}"):
            for path in ("/", "/health", "/classes"):
                assert client.get(prefix + path).status_code == 403
            assert client.post(f"{prefix}/predict", content=SMALL_IMAGE).status_code == 403

        phone_headers = {"Host": "192.0.2.1:8000"}
        response = client.post(f"/{token}/predict", content=SMALL_IMAGE, headers=phone_headers)
        assert response.status_code == 200
        assert client.get(f"/{token}", follow_redirects=True).url.path == f"/{token}/"
        oversized_body = iter([bytes(2**20)] * 41)
        assert client.post(f"/{token}/predict", content=oversized_body).status_code == 413


@pytest.mark.parametrize(
    ("is_on_network", "expected_host"), [(False, "127.0.0.1"), (True, "0.0.0.0")]
)
def test_only_a_server_with_a_token_leaves_loopback(monkeypatch, is_on_network, expected_host):
    create_listener = MagicMock()
    monkeypatch.setattr(socket, "create_server", create_listener)
    for name in ("ModelReloader", "create_server", "unmap_large_blocks"):
        monkeypatch.setattr(app, name, MagicMock())

    app.serve_model(Mock(), "champion", 8000, is_on_network)

    create_listener.assert_called_once_with((expected_host, 8000))
    _, token = app.create_server.call_args.args
    assert bool(token) == is_on_network


def test_full_temporary_directory_gets_507(client, monkeypatch):
    error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(uploads, "SpooledTemporaryFile", Mock(side_effect=error))
    assert client.post("/predict", content=SMALL_IMAGE).status_code == 507


def test_port_in_use_is_rejected(client):
    port = client.base_url.port
    with pytest.raises(PlantlabError, match=f"Port {port} "):
        app.serve_model(Mock(), "champion", port)


def test_small_image_does_not_wait_for_large_ones(client, blocked_decoder):
    with ThreadPoolExecutor() as pool:
        requests = [pool.submit(client.post, "/predict", content=LARGE_IMAGE) for _ in range(3)]
        wait_until(lambda: blocked_decoder.start_count, 30, 0.01)
        assert client.post("/predict", content=SMALL_IMAGE).status_code == 200
        assert blocked_decoder.start_count == 1
        blocked_decoder.release.set()
        assert [request.result().status_code for request in requests] == [200] * 3


def test_request_beyond_pending_limit_gets_503(client, blocked_decoder, monkeypatch):
    monkeypatch.setattr(app, "MAX_PENDING_REQUESTS", 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(client.post, "/predict", content=LARGE_IMAGE)
        wait_until(lambda: blocked_decoder.start_count, 30, 0.01)
        assert client.post("/predict", content=SMALL_IMAGE).status_code == 503
        blocked_decoder.release.set()
    assert client.post("/predict", content=SMALL_IMAGE).status_code == 200


def test_failed_decode_frees_its_image_without_garbage_collection(client, monkeypatch):
    references = []

    def fail_with_image_allocated(data, spec):
        image = Image.new("RGB", (8, 8))
        references.append(weakref.ref(image))
        raise UnreadableImageError("damaged image")

    monkeypatch.setattr(app, "decode_tiled_image", fail_with_image_allocated)
    gc.disable()
    try:
        assert client.post("/predict", content=SMALL_IMAGE).status_code == 422
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("data", "expected_status"),
    [
        (b"", b""),
        (REQUEST_HEAD, b""),
        (REQUEST_HEAD + b"\r\nabc", b"408"),
        (REQUEST_HEAD + FORM_HEADER + b"\r\n--x\r\n", b"408"),
    ],
    ids=["silent", "headers", "body", "form"],
)
def test_stalled_client_is_disconnected(client, monkeypatch, data, expected_status):
    monkeypatch.setattr(uploads, "IDLE_TIMEOUT_SECONDS", 0.5)
    with send_raw_request(client, data) as connection, connection.makefile("rb") as response:
        assert response.read()[9:12] == expected_status


@pytest.mark.parametrize("header", [b"", FORM_HEADER], ids=["body", "form"])
def test_disconnect_logs_one_line(client, monkeypatch, header):
    logger = Mock()
    monkeypatch.setattr(app, "logger", logger)
    with send_raw_request(client, REQUEST_HEAD + header + b"\r\n--x\r\n"):
        assert client.get("/health").status_code == 200
    wait_until(lambda: logger.method_calls, 30, 0.01)
    assert client.post("/predict", content=SMALL_IMAGE).status_code == 200
    assert len(logger.method_calls) == 1
