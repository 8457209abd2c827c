"""Write the review queue's HTML page, and the review sheet that a person fills in."""

import hashlib
import io
import json
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path

from plantmodels.common.files import write_atomically
from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import DECODER_VERSION, UnreadableImageError
from tasks.common.console import write_csv
from tasks.datasets.review.entry import ID_HEADER, ReviewEntry, sort_by_priority

SHEET_HEADER = ("path", "label", "domain", ID_HEADER)
MAX_DISPLAYED_IMAGES = 300
THUMBNAIL_SIZE = 240


def write_review_sheet(
    output_directory: Path, entries: Mapping[str, ReviewEntry], previous_hash: str
) -> tuple[Path, str]:
    """Write `entries` in the order of their ids, and return the file's path and hash.

    Only a file with `previous_hash` is overwritten, so an edited sheet stays. Predictions are
    omitted, so that none can be mistaken for a label.
    """
    sorted_entries = sorted(entries.items(), key=lambda item: item[1].number)
    rows = (
        [entry.path, "", entry.domain, entry.format_id(sha256)] for sha256, entry in sorted_entries
    )
    buffer = io.StringIO()
    write_csv(buffer, SHEET_HEADER, rows)
    content = buffer.getvalue().encode("utf-8-sig")  # Excel needs the BOM to read UTF-8
    candidate_paths = (output_directory / f"to-label-{number}.csv" for number in count(1))
    sheet_path = next(
        path
        for path in candidate_paths
        if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() == previous_hash
    )
    with write_atomically(sheet_path) as temporary_path:
        temporary_path.write_bytes(content)
    return sheet_path, hashlib.sha256(content).hexdigest()


def load_thumbnails(
    cache_directory: Path, entries: Mapping[str, ReviewEntry], read_image: Callable[[str], bytes]
) -> dict[str, str]:
    """Return a data URI, by hash, for the first `MAX_DISPLAYED_IMAGES` of `entries` by priority.

    Only the images that the previous call did not return are decoded.
    """
    from plantmodels.common.html import encode_image_uri  # loads Jinja
    from plantmodels.data.thumbnails import create_thumbnail

    cache_path = cache_directory / f"thumbnails-{THUMBNAIL_SIZE}-decoder{DECODER_VERSION}.json"
    cached_uris = json.loads(cache_path.read_text()) if cache_path.exists() else {}

    def load_thumbnail(sha256: str) -> str:
        if cached_uris.get(sha256):
            return cached_uris[sha256]
        try:
            return encode_image_uri(create_thumbnail(read_image(sha256), THUMBNAIL_SIZE))
        except UnreadableImageError:  # the copy was edited or deleted meanwhile
            return ""

    hashes = sort_by_priority(entries)[:MAX_DISPLAYED_IMAGES]
    uris = dict(zip(hashes, map_in_threads(load_thumbnail, hashes), strict=True))
    with write_atomically(cache_path) as temporary_path:
        temporary_path.write_text(json.dumps(uris))
    return uris


def write_review_page(
    page_path: Path,
    entries: Mapping[str, ReviewEntry],
    thumbnail_uris: Mapping[str, str],
    sheet_name: str,
    classes: Sequence[str],
) -> None:
    """Write a page with those of `entries` that `thumbnail_uris` has, in its order."""
    from plantmodels.common.html import render_template  # loads Jinja

    html = render_template(
        files(__package__) / "page.html",
        entry_count=len(entries),
        figures=[
            (entries[sha256].format_id(sha256), entries[sha256], uri)
            for sha256, uri in thumbnail_uris.items()
        ],
        sheet_name=sheet_name,
        classes=classes,
    )
    with write_atomically(page_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
