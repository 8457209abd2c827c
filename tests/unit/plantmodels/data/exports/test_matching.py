import pytest

from plantmodels.data.exports import photo_lookup
from plantmodels.data.exports.expansion import read_export
from tests.support.annotations import create_source
from tests.support.exports import BOXES, format_coco, format_yolo

CLASS_FILE = {"classes.txt": "rust\nscab"}


def format_table(*rows):
    return "file,label,split,xmin,ymin,xmax,ymax\n" + "".join(f"{row},1,1,30,30\n" for row in rows)


def list_labels(export):
    return {
        path: [label for shape in annotation.shapes for label in shape.labels]
        for path, annotation in export.annotations.items()
    }


@pytest.mark.parametrize(
    "contents",
    [
        {"x.csv": format_table("vale/1.png,scab,", "hill/1.png,rust,")},
        {
            "a.json": format_coco(BOXES[1:], "vale/1.png"),
            "b.json": format_coco(BOXES[:1], "hill/1.png"),
        },
    ],
)
def test_photo_does_not_take_the_boxes_of_an_absent_photo_with_its_name(contents):
    export = read_export(create_source("hill/1.png", contents=contents))
    assert list_labels(export) == {"hill/1.png": ["rust"]}
    assert list(export.errors) == ["vale/1.png"]


def test_photo_that_two_references_match_equally_has_no_boxes():
    contents = {"x.csv": format_table("vale/1.png,scab,", "hill/1.png,rust,")}
    export = read_export(create_source("1.png", contents=contents))
    assert not export.annotations
    assert "vale/1.png or hill/1.png" in export.errors["1.png"]


@pytest.mark.parametrize("photo_path", ["my leaf.png", "my_leaf.png"])
@pytest.mark.parametrize(
    "contents",
    [
        CLASS_FILE | {"labels/0a1b2c3d-my_leaf.txt": format_yolo()},
        {"result.json": format_coco(name="images/3/0a1b2c3d-my_leaf.png")},
    ],
)
def test_upload_prefix_is_stripped(photo_path, contents):
    export = read_export(create_source(photo_path), create_source(contents=contents))
    assert list_labels(export) == {photo_path: ["rust", "scab"]}


def test_full_name_outranks_a_name_with_a_prefix():
    contents = CLASS_FILE | {"20260101-a.txt": format_yolo(), "a.txt": format_yolo(BOXES[:1])}
    assert list_labels(read_export(create_source("a.png", contents=contents))) == {
        "a.png": ["rust"]
    }


def test_subset_selects_among_photos_with_one_name():
    images = "".join(
        f'<image name="1.png" subset="{subset}">'
        f'<box label="{label}" xtl="1" ytl="1" xbr="30" ybr="30"/></image>'
        for subset, label in (("Train", "rust"), ("Test", "scab"))
    )
    expected = {"images/Train/1.png": ["rust"], "images/Test/1.png": ["scab"]}
    for contents in (
        {"annotations.xml": f"<annotations>{images}</annotations>"},
        {"x.csv": format_table("1.png,rust,train", "1.png,scab,test")},
    ):
        assert list_labels(read_export(create_source(*expected, contents=contents))) == expected


def test_repeated_names_are_matched_in_linear_time(monkeypatch):
    ranked_paths = []
    select_by_name = photo_lookup._select_by_name
    monkeypatch.setattr(
        photo_lookup,
        "_select_by_name",
        lambda paths, *names: ranked_paths.extend(paths) or select_by_name(paths, *names),
    )
    expected = {f"images/plot{index}/1.png": f"labels/plot{index}/1.txt" for index in range(100)}
    contents = CLASS_FILE | dict.fromkeys(expected.values(), format_yolo())
    export = read_export(create_source(*expected, contents=contents))
    assert {path: file.path for path, file in export.files.items()} == expected
    assert len(ranked_paths) == len(expected)
