"""Annotation files through `collect_annotations`: dialects, rejected rows and errors."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.leaf_ids import strip_scope
from tests.support.annotations import (
    create_manifest,
    create_source,
    encode_content,
    encode_workbook,
)

PATHS = ("shots/IMG_1.JPG", "shots/IMG_2.JPG", "shots/007.png")
LABELS = dict(zip(PATHS, ("rust", "mildiou précoce", "rust"), strict=True))


def collect_from_file(content, name="a.csv", value_column=None, paths=PATHS, option="labels"):
    """Pass `content` as the `labels` or `groups` file of a first version that has `paths`."""
    file = AnnotationFile(name, encode_content(content), value_column)
    return collect_annotations(
        create_source(*paths), create_manifest(), DataConfig(), **{option: file}
    )


def format_bare_stem(path):
    return path.removeprefix("shots/").rpartition(".")[0].lstrip("0")


@settings(derandomize=True, deadline=None)
@given(
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    title_rows=st.sampled_from([[], [["Survey, 2026"], []], [["Site", "North"], ["", ""]]]),
    header=st.sampled_from([("path", "label"), ("Image ID", "Disease"), ("File name ", " CLASS")]),
    format_reference=st.sampled_from([str, str.lower, format_bare_stem, "C:\\x\\{}".format]),
    column_order=st.permutations(range(3)),
)
def test_labels_are_independent_of_the_csv_dialect(
    delimiter, encoding, line_terminator, title_rows, header, format_reference, column_order
):
    rows = [[*header, "notes"], ["", "", ""]]
    rows += [[format_reference(path), label, "wet, torn"] for path, label in LABELS.items()]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_terminator)
    writer.writerows(title_rows)
    writer.writerows([row[index] for index in column_order] for row in rows)

    annotations = collect_from_file(text.getvalue().encode(encoding))

    assert annotations.labels == LABELS
    assert annotations.rejected_files == {}


@pytest.fixture
def workbook_annotations():
    """The result for a workbook with a comment tab, a title row, numbers and a merged cell."""
    tabs = {
        "Comments": [["file", "comment"], ["IMG_1", "blurry"]],
        "Images": [
            ["Trial"],
            [],
            ["No.", "Photo", "Class", "Leaf no."],
            [7, "IMG_1", 2, 31],
            [8, "IMG_2", 2.0, None],
            [9, 7, 3, "n/a"],
        ],
    }
    return collect_from_file(encode_workbook(tabs, {"Images": "D4:D5"}), "trial.xlsx")


def test_numeric_workbook_cells_are_read_as_integers(workbook_annotations):
    assert workbook_annotations.labels == {PATHS[0]: "2", PATHS[1]: "2", PATHS[2]: "3"}


def test_merged_id_cell_applies_to_all_its_rows(workbook_annotations):
    (leaf_id,) = workbook_annotations.leaf_ids[PATHS[0]]
    assert strip_scope(leaf_id) == "31"
    assert workbook_annotations.leaf_ids == {PATHS[0]: {leaf_id}, PATHS[1]: {leaf_id}}


@pytest.mark.parametrize(
    "text",
    [
        "Survey, 2026\nlabel\tnotes\tpath\nrust\twet, torn\tIMG_1.JPG\nscab\tdry, old\tIMG_2.JPG\n",
        "Survey, 2026\nid;area;label\nIMG_1;1,5;rust\nIMG_2;2,5;scab\n",
    ],
    ids=["tab", "semicolon"],
)
def test_comma_in_every_data_row_is_not_taken_for_the_delimiter(text):
    assert collect_from_file(text).labels == {PATHS[0]: "rust", PATHS[1]: "scab"}


def test_unknown_column_error_has_a_remedy_when_no_other_column_has_values():
    with pytest.raises(PlantlabError, match="no column 'grade'; add it"):
        collect_from_file("file,label\nIMG_1,\n", value_column="grade")


def test_file_without_header_is_read():
    text = "".join(f"{path},{label}\n" for path, label in LABELS.items())
    assert collect_from_file(text).labels == LABELS


def test_one_hot_columns_are_read():
    text = "image_id,rust,mildiou précoce\nIMG_1,1,0\nIMG_2,0,1\n007,1,0\n"
    assert collect_from_file(text).labels == LABELS


def test_unresolved_rows_and_images_are_rejected_with_reasons():
    paths = (*PATHS, "a/1.jpg", "b/1.jpg", "c.jpg", "a.csv")
    text = "file,label\ngone.jpg,x\nIMG_1,x\nIMG_2,\n007,x\n007,healthy\n1.jpg,x\n"
    expected_fragments = {
        "gone.jpg": "line 2",
        PATHS[1]: "no class",
        PATHS[2]: "x and healthy",
        "a/1.jpg": "a/1.jpg or b/1.jpg",
        "b/1.jpg": "a/1.jpg or b/1.jpg",
        "c.jpg": "not in a.csv",
    }

    annotations = collect_from_file(text, paths=paths)

    assert annotations.labels == {PATHS[0]: "x"}
    reasons = annotations.unlabeled_files | annotations.rejected_files
    assert reasons.keys() == expected_fragments.keys()
    for path, fragment in expected_fragments.items():
        assert fragment in reasons[path]


@pytest.mark.parametrize(
    ("text", "option", "error_pattern"),
    [
        ("file,expert,student\nIMG_1,x,y\n", "labels", "'expert', 'student' with --label-column"),
        ("file,label\nIMG_1,rust\n", "groups", "--group-column"),
        ("file,label\nother.jpg,x\n", "labels", "No column of a.csv .* 'other.jpg'"),
        ("file,class,split\nIMG_1,x,B\n", "labels", "'B' in line 2"),
        ("", "labels", "a.csv is empty"),
        ("PK\x03\x04 cut", "labels", "a.csv cannot be read"),
    ],
)
def test_invalid_file_raises_with_the_cause(text, option, error_pattern):
    with pytest.raises(PlantlabError, match=error_pattern):
        collect_from_file(text, option=option)


def test_header_may_equal_an_image_stem():
    annotations = collect_from_file("image,a\nimage.jpg,x\n", paths=["image.jpg"])
    assert annotations.labels == {"image.jpg": "x"}


def test_label_column_option_ignores_case():
    annotations = collect_from_file("file,expert,student\nIMG_1,x,y\n", value_column="Student")
    assert annotations.labels == {PATHS[0]: "y"}


def test_ai_challenger_tomato_classes_are_merged_as_in_the_paper(real_images_directory):
    (json_path,) = (real_images_directory / "ai-challenger").glob("*.json")
    data = json_path.read_bytes()
    class_ids = {f"images/{item['image_id']}": item["disease_class"] for item in json.loads(data)}
    expected_paths = {
        path for path, class_id in class_ids.items() if class_id >= 41 and class_id not in (44, 45)
    }

    annotations = collect_from_file(data, json_path.name, paths=class_ids)

    labels = annotations.labels
    assert labels.keys() == expected_paths
    assert annotations.rejected_files.keys() == class_ids.keys() - expected_paths
    assert len(set(labels.values())) == 10
    early_blight_ids = {class_ids[path] for path in labels if labels[path].endswith("Early_blight")}
    assert early_blight_ids == {46, 47}
