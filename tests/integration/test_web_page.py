"""The page of a web export in Chromium, under a sub-path of a host."""

import csv
import json
from urllib.parse import urlsplit

import pytest

from plantmodels.inference.label_rule import LabelRule
from tasks.serving.web.output_directory import write_files
from tasks.serving.web.static_site import create_site
from tests.support.images import create_textured_image, encode_image
from tests.support.inference import GOLDEN_DIRECTORY
from tests.support.web_export import FAKE_RUNTIME, create_metadata, get_runtime, serve_directory

GOLDEN_ONNX_PATH = GOLDEN_DIRECTORY / "export" / "model.onnx"
DISEASED_PATH = GOLDEN_DIRECTORY / "images" / "synthetic_yellow_patches.png"
PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
DESKTOP_OPTIONS = {"viewport": {"width": 1280, "height": 800}}
LIST_CACHED_FILES_SCRIPT = """async () => {
    const cache = await caches.open((await caches.keys())[0]);
    return (await cache.keys()).map(request => new URL(request.url).pathname);
}"""


@pytest.fixture
def export_site(tmp_path):
    """A function that exports a model with constant outputs into `tmp_path / "leaves"`."""

    def export(metadata=None, **outputs):
        outputs = {"probabilities": [1, 0, 0, 0], "novelty": [0]} | outputs
        graph_path = tmp_path / "graph.json"
        graph_path.write_text(json.dumps({name: {"data": data} for name, data in outputs.items()}))
        site = create_site(graph_path, metadata or create_metadata(), FAKE_RUNTIME)
        write_files(tmp_path / "leaves", site.files)
        return site

    return export


@pytest.fixture
def page(request, browser):
    with browser.new_context(**getattr(request, "param", PHONE_OPTIONS)) as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


def diagnose_file(page, file):
    """Give `file` to the page, and return the kind of its result."""
    page.set_input_files("input", file)
    return page.get_attribute("#result:not([data-status=waiting])", "data-status")


def test_page_diagnoses_like_predict_after_the_host_is_gone(page, directory_cache, tmp_path):
    site = create_site(GOLDEN_ONNX_PATH, create_metadata(), get_runtime(directory_cache))
    write_files(tmp_path / "leaves", site.files)
    assert b"MIT License" in site.files["runtime/LICENSE"]
    urls = []
    page.context.on("request", lambda request: urls.append(request.url))
    with serve_directory(tmp_path) as (url, requested_paths):
        page.goto(f"{url}leaves/")
        page.evaluate("async () => { await navigator.serviceWorker.ready; }")
    downloaded_sizes = [
        len(site.files[path.removeprefix("/leaves/") or "index.html"]) for path in requested_paths
    ]
    assert sum(downloaded_sizes) == pytest.approx(site.download_bytes, rel=0.01)

    page.goto(f"{url}leaves/?from=home-screen")

    assert page.is_visible("#camera")
    with (GOLDEN_DIRECTORY / "predict.csv").open() as file:
        for row in csv.DictReader(file):
            kind = diagnose_file(page, GOLDEN_DIRECTORY / row["path"])
            assert {"healthy": "ok", "diseased": "ok"}.get(kind, kind) == row["status"]
            assert page.is_visible("#preview") == (kind != "unreadable")
            assert page.is_visible("#retake") == (kind in ("unsure", "unfamiliar"))
            if row["status"] == "ok":
                assert page.text_content("h2") == row["label"].replace("_", " ").capitalize()
                assert f"{float(row['confidence']):.0%}" in page.text_content("#advice")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
    jpeg = encode_image(create_textured_image((640, 480)), "JPEG")
    for data in (b"", jpeg[: len(jpeg) // 2]):
        file = {"name": "leaf.jpg", "mimeType": "image/jpeg", "buffer": data}
        assert diagnose_file(page, file) == "unreadable"
    assert {urlsplit(request_url).netloc for request_url in urls} == {urlsplit(url).netloc}


@pytest.mark.parametrize("page", [DESKTOP_OPTIONS], indirect=True)
def test_later_export_replaces_the_stored_one_once_it_is_complete(page, export_site, tmp_path):
    export_site()
    classes = ["rust", "synthetic_healthy", "<i>miner", "spot"]
    metadata = create_metadata(version="2", classes=classes, severity_grades=["0", "1", "2"])
    metadata["additional_labels"] = LabelRule((0, 2, 3), 0.2).to_dict()
    with serve_directory(tmp_path) as (url, requested_paths):
        page.goto(f"{url}leaves/")
        page.wait_for_selector("[data-state=offline]")
        requested_paths.clear()
        site = export_site(
            metadata, probabilities=[0.5, 0.01, 0.45, 0.04], severity=[0.1, 0.2, 0.7]
        )
        (chunk_path,) = (tmp_path / "leaves" / "model").iterdir()
        chunk = chunk_path.read_bytes()
        chunk_path.write_bytes(chunk[:-1])  # as during an upload
        is_activated = page.evaluate("""async () => {
            const registration = await (await navigator.serviceWorker.ready).update();
            return waitForActivation(registration.installing);
        }""")
        assert not is_activated
        diagnose_file(page, DISEASED_PATH)
        assert page.text_content("#source").endswith("version 1")
        assert not page.is_visible("#severity")

        chunk_path.write_bytes(chunk)
        page.reload()
        page.wait_for_selector("#update")

    with page.expect_navigation():
        page.click("#update button")
    assert diagnose_file(page, DISEASED_PATH) == "diseased"
    assert page.text_content("#source").endswith("version 2")
    assert page.inner_text("#additional-labels") == "Also found: <i>miner"
    assert page.inner_text("#severity") == "Severity: 2"
    assert page.inner_text("#guesses") == "spot (4%)"
    assert not page.is_visible("#camera")
    assert not [path for path in requested_paths if "/runtime/" in path]
    cached_paths = [
        path.removeprefix("/leaves/") for path in page.evaluate(LIST_CACHED_FILES_SCRIPT)
    ]
    assert len(cached_paths) == len(set(cached_paths) & set(site.files))


def test_missing_file_is_reported_and_a_reload_resumes(page, export_site, tmp_path):
    export_site()
    (tmp_path / "leaves" / "model.json").unlink()
    with serve_directory(tmp_path) as (url, requested_paths):
        page.goto(f"{url}leaves/")
        assert "model.json has HTTP status 404" in page.text_content("[data-state=failed]")
        assert not page.is_visible("#inputs")

        export_site()
        requested_paths.clear()
        page.reload()

        page.wait_for_selector("[data-state=offline]")
        assert not [path for path in requested_paths if path.endswith(".bin")]


def test_page_on_plain_http_works_and_says_that_it_is_not_saved(page, export_site, tmp_path):
    export_site()
    page.context.route(
        "**/*", lambda route: route.fulfill(path=tmp_path / urlsplit(route.request.url).path[1:])
    )

    page.goto("http://farm.test/leaves/index.html")

    assert "https://" in page.text_content("[data-state=insecure]")
    assert diagnose_file(page, DISEASED_PATH) == "diseased"


def test_page_opened_as_a_file_explains_hosting(page, export_site, tmp_path):
    export_site()

    page.goto((tmp_path / "leaves" / "index.html").as_uri())

    assert "cannot run from a file" in page.text_content("[data-state=failed]")
    assert not page.is_visible("#inputs")
