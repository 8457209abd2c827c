"""The report's page and files."""

import io
from types import SimpleNamespace

from PIL import Image

from tasks.reporting.contents import Report
from tasks.reporting.html_report import MAX_DISPLAYED_ERRORS, write_report


def read_image(record):
    buffer = io.BytesIO()
    Image.new("RGB", (32, 32)).save(buffer, "JPEG")
    return buffer.getvalue()


def test_many_variants_are_escaped_and_only_the_first_is_expanded(create_variant, tmp_path):
    variants = [create_variant(name, [20]) for name in ("<i>$x$", "b", "c", "d")]

    write_report(Report("<b>Title", variants, []), SimpleNamespace(read_image=read_image), tmp_path)

    html = (tmp_path / "report.html").read_text("utf-8")
    assert "<h1>&lt;b&gt;Title</h1>" in html
    assert "<i>" not in html
    assert html.count("<figure>") == MAX_DISPLAYED_ERRORS
    assert html.count(", by class</summary>") == 3
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {
        "confusion-1.pdf",
        "curves.pdf",
    }
