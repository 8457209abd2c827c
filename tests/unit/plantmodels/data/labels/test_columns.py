"""Splits, class numbers and numeric file names in annotation files."""

import json

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.annotations import apply_label_file
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from tests.support.annotations import encode_workbook

PATHS = [f"IMG_{index}.jpg" for index in range(12)]
LABELS = {path: ("healthy", "rust")[index % 2] for index, path in enumerate(PATHS)}
HELD_OUT_PATHS = PATHS[8:]


def read_data(data):
    """Return the labels and the held-out splits, by path."""
    annotations = SourceAnnotations()
    labels = apply_label_file(annotations, AnnotationFile("labels", data), PathIndex(PATHS))
    return labels, {
        path: split for path, split in annotations.supplied_splits.items() if split != "train"
    }


def read_rows(header, get_cells):
    rows = [f"{path},{get_cells(path)}" for path in PATHS]
    return read_data("\n".join([header, *rows]).encode())


@pytest.mark.parametrize(
    ("header", "training_cells", "held_out_cells", "expected_split"),
    [
        ("partition", "train", "test", "test"),
        ("data set", "Training", "Validation", "val"),
        ("fold", "train", "test", "test"),
        ("is_valid", "False", "True", "val"),
        ("isTest", "0", "1", "test"),
        ("is_train", "1", "0", "test"),
        ("is_train,is_val,is_test", "1,0,0", "0,1,0", "val"),
        ("subset,previous", "train,test", "val,train", "val"),
        ("is_valid", "True", "False", None),
        ("test", "0", "1", None),
        ("notes", "", "test", None),
    ],
)
def test_split_is_read_from_any_column(header, training_cells, held_out_cells, expected_split):
    labels, splits = read_rows(
        f"file,label,{header}",
        lambda path: (
            f"{LABELS[path]},{held_out_cells if path in HELD_OUT_PATHS else training_cells}"
        ),
    )
    assert labels == LABELS
    assert splits == (dict.fromkeys(HELD_OUT_PATHS, expected_split) if expected_split else {})


def test_split_names_are_never_classes():
    with pytest.raises(PlantlabError, match="no column of classes"):
        read_rows("file,partition", lambda path: "test" if path in HELD_OUT_PATHS else "train")


@pytest.mark.parametrize(
    ("tabs", "expected_splits"),
    [
        ({"Train": PATHS[:8], "Test": HELD_OUT_PATHS}, dict.fromkeys(HELD_OUT_PATHS, "test")),
        ({"Test": PATHS}, {}),
    ],
)
def test_titles_of_several_tabs_give_splits(tabs, expected_splits):
    rows_by_title = {
        title: [("file", "label"), *((path, LABELS[path]) for path in paths)]
        for title, paths in tabs.items()
    }
    assert read_data(encode_workbook(rows_by_title)) == (LABELS, expected_splits)


def test_class_name_outranks_only_a_column_that_numbers_it():
    header = "file,class_id,class_name"
    assert read_rows(header, lambda path: f"{len(LABELS[path])},{LABELS[path]}")[0] == LABELS
    with pytest.raises(PlantlabError, match="--label-column"):
        read_rows(header, lambda path: f"{PATHS.index(path) % 3},{LABELS[path]}")


@pytest.mark.parametrize(
    ("cells", "expected_labels"),
    [(("1", "1.0", "2", "2.0"), {"1", "2"}), (("1.0", "1.5"), {"1.0", "1.5"})],
)
def test_integer_label_has_one_spelling(cells, expected_labels):
    labels, _ = read_rows("file,label", lambda path: cells[PATHS.index(path) % len(cells)])
    assert set(labels.values()) == expected_labels


def test_decimal_stem_outranks_integer_stem():
    index = PathIndex(["1.jpg", "1.0.jpg", "007.jpg"])
    assert list(map(index.find_paths, ["1", "1.0", "7.0"])) == [["1.jpg"], ["1.0.jpg"], ["007.jpg"]]


@pytest.mark.parametrize("header", ["true_label", "Corrected Class"])
def test_revised_label_column_is_ambiguous_only_if_it_disagrees(header):
    header = f"file,label,{header}"
    assert read_rows(header, lambda path: f"{LABELS[path]},{LABELS[path]}")[0] == LABELS
    with pytest.raises(PlantlabError, match="disagree"):
        read_rows(header, lambda path: f"{LABELS[path]},{'rust' if path == PATHS[0] else ''}")


def test_create_ml_image_takes_the_class_of_its_boxes():
    box_labels = {PATHS[0]: ["rust", "rust"], PATHS[1]: ["rust", "scab"], PATHS[2]: []}
    records = [
        {"image": path, "annotations": [{"label": label, "coordinates": {}} for label in labels]}
        for path, labels in box_labels.items()
    ]
    assert read_data(json.dumps(records).encode())[0] == {PATHS[0]: "rust", PATHS[1]: "rust;scab"}
