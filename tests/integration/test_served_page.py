"""The page of `plantlab serve` in Chromium, at a phone's and a desktop's width, behind a token."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from plantmodels.inference.trained_model import TrainedModel
from tasks.serving import app
from tasks.serving.reloader import LoadedModel
from tests.support.inference import GOLDEN_DIRECTORY, SAVED_MODEL_DIRECTORY
from tests.support.serving import run_server

IMAGE_DIRECTORY = GOLDEN_DIRECTORY / "images"
DISEASED_PATH = IMAGE_DIRECTORY / "synthetic_yellow_patches.png"
TOKEN = "token"
CREATE_DATA_TRANSFER_SCRIPT = """bytes => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], "leaf.png"));
    return transfer;
}"""


def load_model(version="1", healthy_suffix="healthy"):
    """Return the golden model, with classes such as `Tomato___<i>_yellow_patches`."""
    model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    classes = [name.replace("synthetic", "Tomato___<i>") for name in model.classes]
    healthy_classes = [name for name in classes if name.endswith(healthy_suffix)]
    model = replace(model, classes=classes, healthy_classes=healthy_classes)
    return LoadedModel(version, model, 1, 1)


@contextmanager
def open_page(browser, reloader, width=360):
    with (
        run_server(reloader, TOKEN) as client,
        browser.new_page(viewport={"width": width, "height": 740}) as page,
    ):
        page.set_default_timeout(60_000)
        page.goto(str(client.base_url.join(TOKEN)))
        yield page


@pytest.fixture
def reloader():
    return SimpleNamespace(current=load_model())


@pytest.fixture
def page(browser, reloader):
    with open_page(browser, reloader) as page:
        yield page


@pytest.mark.parametrize("width", [360, 1280])
def test_disease_has_a_name_an_overlay_and_runners_up(browser, reloader, width):
    with open_page(browser, reloader, width) as page:
        data = list(DISEASED_PATH.read_bytes())
        data_transfer = page.evaluate_handle(CREATE_DATA_TRANSFER_SCRIPT, data)

        page.dispatch_event("label", "drop", {"dataTransfer": data_transfer})

        assert page.text_content("[data-status=diseased] h2") == "Tomato: <i> yellow patches"
        assert page.text_content("#crops").endswith("conditions of tomato")
        assert page.locator("#guesses li").count() == app.TOP_K - 1
        page.wait_for_function("() => document.getElementById('overlay').naturalWidth > 0")
        assert page.is_visible("#overlay")
        assert not page.is_visible("#map")

        page.click("#research summary")

        page.wait_for_function("() => document.getElementById('map').naturalWidth >= 640")
        assert page.is_visible("#map")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_page_takes_the_healthy_classes_of_each_new_version(page, reloader):
    page.wait_for_selector("#classes li", state="attached")
    reloader.current = load_model("2", healthy_suffix="patches")
    page.set_input_files("input", DISEASED_PATH)
    page.wait_for_selector("[data-status=healthy]")
    assert not page.is_visible("#overlay")

    reloader.current = load_model("3", healthy_suffix="no class")
    page.set_input_files("input", DISEASED_PATH)
    page.wait_for_selector("[data-status=ok]")


def test_unsure_image_lists_the_top_classes(page):
    page.set_input_files("input", IMAGE_DIRECTORY / "synthetic_brown_spots.png")

    page.wait_for_selector("[data-status=unsure]")
    assert page.locator("#guesses li").count() == app.TOP_K


def test_ood_image_gets_retake_advice_and_no_diagnosis(page, tmp_path):
    path = shutil.copy(IMAGE_DIRECTORY / "stripes.png", tmp_path / "<b>stripes.png")

    page.set_input_files("input", path)

    assert page.text_content("[data-status=unfamiliar] h2") == "No diagnosis"
    assert "a leaf of tomato" in page.text_content("#advice")
    assert page.is_visible("#retake")
    assert not page.is_visible("#guesses")
    assert "<b>stripes.png" in page.text_content("#source")


def test_additional_labels_and_severity_accompany_only_a_diagnosis(page, monkeypatch):
    create_body = app.create_response_body
    extra_keys = {"additional_labels": ["Tomato___<i>_brown_spots"], "severity": "2"}
    monkeypatch.setattr(app, "create_response_body", lambda rows: create_body(rows) | extra_keys)

    page.set_input_files("input", DISEASED_PATH)

    page.wait_for_selector("[data-status=diseased]")
    assert page.inner_text("#additional-labels") == "Also found: Tomato: <i> brown spots"
    assert page.inner_text("#severity") == "Severity: 2"
    assert "brown spots" not in page.text_content("#guesses")

    page.set_input_files("input", IMAGE_DIRECTORY / "stripes.png")

    page.wait_for_selector("[data-status=unfamiliar]")
    assert not page.is_visible("#additional-labels")
    assert not page.is_visible("#severity")
