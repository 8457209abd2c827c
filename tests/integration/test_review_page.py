"""The page of `plantlab review` in Chromium: by keyboard on a desktop, and by touch on a phone."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tasks.labeling.decisions import load_draft
from tests.support.labeling import LabelingDriver, run_review_server

MARKUP_CLASS = "<b>scab"
OVERFLOW_SCRIPT = "() => document.documentElement.scrollWidth - innerWidth"
TIMEOUT_MS = 60_000


@pytest.fixture
def driver(tmp_path, monkeypatch):
    paths = [f"<i>{index}.jpg" for index in range(4)]
    return LabelingDriver(tmp_path / "workspace", monkeypatch, paths)


@contextmanager
def open_page(browser, driver, width):
    expect.set_options(timeout=TIMEOUT_MS)
    errors = []
    viewport = {"width": width, "height": 740}
    with (
        run_review_server(driver.session) as url,
        browser.new_page(viewport=viewport, has_touch=width < 700) as page,
    ):
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        yield page
    assert errors == []


def wait_for_photo(page, expected_counts):
    """Wait until the page has `expected_counts` and a photo, and return the photo's path."""
    expect(page.locator("#counts")).to_have_text(expected_counts)
    expect(page.locator("#frame img")).to_be_visible()
    assert page.evaluate(OVERFLOW_SCRIPT) <= 0
    return page.text_content("#details")


def test_keyboard_labels_survive_a_reload_and_are_saved(browser, driver):
    driver.set_data_config(f"{{classes: {[f'virus {letter}' for letter in 'abcdefgh']}}}")
    with open_page(browser, driver, 1280) as page:
        first_path = wait_for_photo(page, "0 of 4 done")
        page.keyboard.press("Enter")  # chooses nothing
        page.keyboard.type("02")
        second_path = wait_for_photo(page, "1 of 4 done")
        page.keyboard.press("Delete")
        wait_for_photo(page, "2 of 4 done")

        page.reload()
        wait_for_photo(page, "2 of 4 done")
        page.keyboard.press("Control+z")
        assert wait_for_photo(page, "1 of 4 done") == second_path
        page.keyboard.type("vir c\n")
        third_path = wait_for_photo(page, "2 of 4 done")
        page.keyboard.press("Space")
        expect(page.locator("#frame")).to_have_class("zoomed")
        page.keyboard.type(f"{MARKUP_CLASS}\n\n")
        expect(page.locator("#classes [data-label]").last).to_have_text(f"11{MARKUP_CLASS}")
        page.keyboard.type("+11")
        expect(page.locator("#current")).to_contain_text("choose the second class")
        page.keyboard.type("02")
        wait_for_photo(page, "3 of 4 done")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#current")).to_have_text(f"You chose: {MARKUP_CLASS} + rust")
        page.keyboard.press("Control+s")

        expect(page.locator("#message")).to_contain_text("Saved: 3 added.")
        wait_for_photo(page, "0 of 1 done")
    expected = {first_path: "rust", second_path: "virus c", third_path: MARKUP_CLASS}
    assert driver.get_field_labels() == expected


def test_phone_skips_discards_restores_and_corrects(browser, driver):
    record = driver.session.snapshot.records[driver.find_hash("rust/0.jpg")]
    suspect = SimpleNamespace(record=record, predicted_label="healthy", confidence=0.9)
    driver.session.analysis.suspects = [suspect]
    with open_page(browser, driver, 360) as page:
        skipped_path = wait_for_photo(page, "0 of 4 done")
        page.tap("#skip")
        discarded_path = wait_for_photo(page, "0 of 4 done, 1 skipped")
        page.tap("#discard")
        for done_count in (1, 2):
            wait_for_photo(page, f"{done_count} of 4 done, 1 skipped")
            page.tap("[data-label=rust]")
        page.tap("#revisit")
        assert wait_for_photo(page, "3 of 4 done") == skipped_path

        page.tap("[data-list=check]")
        assert wait_for_photo(page, "0 of 1 done") == "rust/0.jpg"
        expect(page.locator("#suggestion")).to_have_text("Model's guess: healthy, 90%")
        page.tap("[data-label=healthy]")
        expect(page.locator("#save")).to_have_text("Save 4")
        page.tap("#save")
        expect(page.locator("#message")).to_contain_text("2 added, 1 corrected, 1 discarded")

        page.tap("[data-list=discarded]")
        assert wait_for_photo(page, "0 of 1 done") == discarded_path
        page.tap("#keep")
        expect(page.locator("#save")).to_have_text("Save 1")
    assert driver.get_labels()["rust/0.jpg"] == "healthy"
    assert [row.action for row in load_draft(driver.workspace).decisions.values()] == ["restore"]


def test_page_stays_on_a_photo_whose_decision_was_not_stored(browser, driver):
    with open_page(browser, driver, 1280) as page:
        path = wait_for_photo(page, "0 of 4 done")
        page.route("**/decisions", lambda route: route.abort())
        page.keyboard.type("1")
        expect(page.locator("#message.error")).to_contain_text("does not answer")
        page.unroute("**/decisions")

        driver.record_decision(path, "label", "rust")  # as a second tab does
        page.keyboard.type("1")

        expect(page.locator("#current")).to_have_text("You chose: rust")
        assert wait_for_photo(page, "1 of 4 done") == path
