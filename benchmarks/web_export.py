"""Compare a web export in Chromium with `plantlab predict`, on real images.

    python -m benchmarks.web_export WORKSPACE SITE IMAGE_DIRECTORY... [--count N] [--large-count N]

SITE is the output of `plantlab export --format web` in WORKSPACE. Up to `--count` images are drawn
from each directory. `--large-count` phone-sized JPEG files with EXIF rotations are made from them.
"""

import argparse
import csv
import io
import json
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from playwright.sync_api import Page, sync_playwright

from benchmarks.harness import clear_service_variables, format_verdict, run_command
from plantmodels.data.decoding.exif import TRANSPOSE_METHODS
from plantmodels.data.sources import walk_files
from tasks.common.formatting import format_markdown_table
from tests.support.web_export import serve_directory

MIN_LABEL_AGREEMENT = 0.99
LARGE_SIZES = ((4032, 3024), (4000, 3000), (4624, 3468), (8064, 6048))  # 12 to 48 megapixels
SENSOR_NOISE_LEVELS = 12
# A rotation's inverse is the opposite rotation; every other orientation is its own inverse.
INVERSE_ORIENTATIONS = {6: 8, 8: 6}
BROWSER_OPTIONS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
HEADER = ("Images", "Count", "Same label", "Same status", "Max confidence gap", "Median s", "Max s")
# Records each result as the page shows it, with the seconds since the file was chosen.
RECORDER_SCRIPT = """() => {
    const show = showResult;
    let startTime;
    showResult = result => {
        show(result);
        const seconds = (performance.now() - startTime) / 1000;
        if (result.status === "waiting") startTime = performance.now();
        else resolveResult({...result, preview: null, seconds});
    };
}"""


def sample_images(directory: Path, count: int) -> list[Path]:
    """Return up to `count` files under `directory`, other than annotations."""
    paths = sorted(path for path in walk_files(directory) if path.suffix not in (".xml", ".csv"))
    return random.Random(0).sample(paths, min(count, len(paths)))


def create_large_images(source_paths: list[Path], directory: Path) -> list[Path]:
    """Enlarge each of `source_paths`, add noise, and store it in the next EXIF orientation."""
    generator = np.random.default_rng(0)
    paths = []
    for index, source_path in enumerate(source_paths):
        size = LARGE_SIZES[index // 8 % len(LARGE_SIZES)]
        pixels = np.asarray(Image.open(source_path).convert("RGB").resize(size))
        noise = generator.integers(0, SENSOR_NOISE_LEVELS, (*pixels.shape[:2], 1), np.uint8)
        image = Image.fromarray(np.minimum(pixels, 255 - noise) + noise)
        orientation = 1 + index % 8
        method = TRANSPOSE_METHODS.get(INVERSE_ORIENTATIONS.get(orientation, orientation))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        paths.append(directory / f"{index}.jpg")
        (image if method is None else image.transpose(method)).save(
            paths[-1], exif=exif, quality=92
        )
    return paths


def diagnose_in_page(page: Page, path: Path) -> dict[str, Any]:
    """Choose `path` in the page, and return the result that it shows."""
    page.evaluate("() => { window.nextResult = new Promise(done => window.resolveResult = done) }")
    page.set_input_files("input", path)
    return page.evaluate("nextResult")


def summarize_pairs(name: str, pairs: list[tuple[dict[str, Any], dict[str, str]]]) -> list[str]:
    """Return the table row for `pairs` of a page's result and a row of `plantlab predict`."""
    gaps = [
        abs(actual["confidence"] - float(expected["confidence"]))
        for actual, expected in pairs
        if "confidence" in actual and expected["confidence"]
    ]
    seconds = [actual["seconds"] for actual, _ in pairs]
    return [
        name,
        str(len(pairs)),
        str(count_agreements(pairs, "label")),
        str(count_agreements(pairs, "status")),
        f"{max(gaps, default=0):.4f}",
        f"{statistics.median(seconds):.2f}",
        f"{max(seconds):.2f}",
    ]


def count_agreements(pairs: list[tuple[dict[str, Any], dict[str, str]]], key: str) -> int:
    """Return the number of `pairs` that have the same value under `key`."""
    return sum(actual.get(key, "") == expected[key] for actual, expected in pairs)


def compare_results(workspace: Path, site: Path, paths_by_name: dict[str, list[Path]]) -> None:
    """Print the agreement on each set of images, and on all of them."""
    version = json.loads((site / "model.json").read_text())["version"]
    all_paths = [path for paths in paths_by_name.values() for path in paths]
    output = run_command(workspace, "plantlab", "predict", "--model", version, *all_paths).stdout
    rows = dict(zip(all_paths, csv.DictReader(io.StringIO(output)), strict=True))
    with sync_playwright() as playwright:
        executable_path = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=executable_path, args=BROWSER_OPTIONS)
        page = browser.new_page()
        page.set_default_timeout(600_000)
        with serve_directory(site) as (url, requested_paths):
            page.goto(url)
            page.wait_for_selector("[data-state=offline]")
        start_time = time.perf_counter()
        page.reload()  # with the host gone
        page.wait_for_selector("[data-state=offline]")
        start_seconds = time.perf_counter() - start_time
        page.evaluate(RECORDER_SCRIPT)
        pairs = {path: (diagnose_in_page(page, path), rows[path]) for path in all_paths}
        print(f"Chromium {browser.version}, version {version}")
    byte_count = sum((site / (path[1:] or "index.html")).stat().st_size for path in requested_paths)
    print(f"Download: {byte_count / 1e6:.2f} MB. Offline start: {start_seconds:.1f} s.")
    table_rows = [
        summarize_pairs(name, [pairs[path] for path in paths])
        for name, paths in (paths_by_name | {"All": all_paths}).items()
        if paths
    ]
    print(format_markdown_table(HEADER, table_rows))
    for path, (actual, expected) in pairs.items():
        if (actual.get("label", ""), actual["status"]) != (expected["label"], expected["status"]):
            print(
                f"{path}: {actual.get('label')} ({actual['status']}) in the page, "
                f"{expected['label']} ({expected['status']}, {expected['confidence']}) from predict"
            )
    agreement = count_agreements(list(pairs.values()), "label") / len(pairs)
    print(f"Label agreement: {agreement:.1%}, {format_verdict(agreement >= MIN_LABEL_AGREEMENT)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("site", type=Path)
    parser.add_argument("image_directories", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--large-count", type=int, default=32)
    options = parser.parse_args()
    clear_service_variables()
    paths_by_name = {
        directory.name: sample_images(directory.resolve(), options.count)
        for directory in options.image_directories
    }
    paths = [path for paths in paths_by_name.values() for path in paths]
    jpeg_paths = [path for path in paths if path.suffix.lower() == ".jpg"]
    source_paths = random.Random(0).sample(jpeg_paths, min(options.large_count, len(jpeg_paths)))
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths_by_name["Enlarged"] = create_large_images(source_paths, Path(temporary_directory))
        compare_results(options.workspace, options.site, paths_by_name)


if __name__ == "__main__":
    main()
