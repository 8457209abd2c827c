import csv
import io
import json

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.crops import PhotoCropper
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.exports import expand_export
from plantmodels.data.labels.leaf_ids import strip_scope
from tests.support.annotations import create_manifest, create_source
from tests.support.exports import (
    BOXES,
    create_photo,
    format_coco,
    format_cvat,
    format_label_studio,
    format_voc,
    format_yolo,
)

PHOTO = create_photo()
CVAT_SHAPES = (
    '<box label="rust" xtl="10" ytl="5" xbr="40" ybr="45"/><points label="tip" points="1,1"/>'
    '<polygon label="scab" points="50,10;90,15;60,30"><attribute name="Severity">2</attribute>'
    "</polygon>"
)
LABEL_STUDIO_VALUES = [
    {"x": 10, "y": 10, "width": 30, "height": 80, "rotation": 0, "rectanglelabels": ["rust"]},
    {"points": [[50, 20], [90, 30], [60, 60]], "polygonlabels": ["scab"]},
]
FLAT_REGIONS = [
    value | {"original_width": 100, "original_height": 50} for value in LABEL_STUDIO_VALUES
]
LABELME_SHAPES = [
    {"label": "rust", "points": [[40, 45], [10, 5]], "shape_type": "rectangle"},
    {"label": "scab", "points": [[50, 10], [90, 15], [60, 30]], "shape_type": "polygon"},
    {"label": "vein", "points": [[0, 0], [90, 40]], "shape_type": "line"},
]
CREATE_ML_BOXES = [
    {"label": "rust", "coordinates": {"x": 25, "y": 25, "width": 30, "height": 40}},
    {"label": "scab", "coordinates": {"x": 70, "y": 20, "width": 40, "height": 20}},
]


def format_csv(*rows):
    output = io.StringIO()
    csv.writer(output).writerows(rows)
    return output.getvalue()


EXPORTS = {
    "voc": ("JPEGImages/a.png", {"Annotations/a.xml": format_voc()}),
    "voc, wrong name and no size": ("a.png", {"a.xml": format_voc(size=(0, 0), name="R&D.jpg")}),
    "voc, wrong size": ("a.png", {"a.xml": format_voc(size=(416, 416))}),
    "voc, utf-16": ("a.png", {"a.xml": format_voc().encode("utf-16")}),
    "coco": ("train2017/a.png", {"annotations/instances_train2017.json": format_coco()}),
    "yolo": ("images/a.png", {"labels/a.txt": format_yolo(), "data.yaml": "names: [rust, scab]"}),
    "yolo polygon and obb": (
        "obj_train_data/a.png",
        {
            "obj_train_data/a.txt": "0 .1 .1 .4 .1 .4 .9 .1 .9\n1 .5 .2 .9 .3 .6 .6",
            "obj.names": "rust\nscab\n",
        },
    ),
    "yolo pose": (
        "a.png",
        {
            "a.txt": format_yolo().replace("\r", " 0.5 0.5 2"),
            "data.yaml": "kpt_shape: [1, 3]\nnames:\n  0: rust\n  1: scab",
        },
    ),
    "cvat": ("images/a.png", {"annotations.xml": format_cvat(CVAT_SHAPES)}),
    "label studio": ("a.png", {"export.json": format_label_studio(*LABEL_STUDIO_VALUES)}),
    "json-min": ("a.png", {"export.json": json.dumps([{"image": "a.png", "label": FLAT_REGIONS}])}),
    "label studio csv": (
        "a.png",
        {"export.csv": format_csv(["image", "label"], ["a.png", json.dumps(FLAT_REGIONS)])},
    ),
    "labelme": ("a.png", {"a.json": json.dumps({"shapes": LABELME_SHAPES})}),
    "create ml": (
        "a.png",
        {"x.json": json.dumps([{"image": "a.png", "annotations": CREATE_ML_BOXES}])},
    ),
    "csv": (
        "a.png",
        {"x.csv": "File;Class;X min;Ymin;xmax;y_max\na;rust;10,0;5;40;45\nA;scab;50;10;90;30"},
    ),
    "two formats": ("a.png", {"a.xml": format_voc(), "coco.json": format_coco()}),
}


def collect(contents, photo_paths=("a.png",), classes=(), **options):
    source = create_source(contents=dict.fromkeys(photo_paths, PHOTO) | contents)
    manifest = create_manifest(*classes)
    source = expand_export(source, ClassPolicy.for_command(manifest, DataConfig()), **options)
    return source, collect_annotations(source, manifest, DataConfig())


def list_boxes(source, annotations):
    cropper = PhotoCropper(lambda: PHOTO)
    return [
        (annotations.source_labels[path], *cropper.locate_region(source.export.crops[path].region))
        for path in annotations.labels
    ]


@pytest.mark.parametrize("name", EXPORTS)
def test_every_format_gives_the_same_crops(name):
    photo_path, contents = EXPORTS[name]
    source, annotations = collect(contents, [photo_path])
    assert list_boxes(source, annotations) == BOXES
    assert not annotations.rejected_files | annotations.unlabeled_files


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        # Label Studio rotates about the top left corner, and CVAT about the center.
        (
            "x.json",
            format_label_studio(
                {"x": 50, "y": 20, "width": 30, "height": 20, "rotation": 90, "labels": ["rust"]}
            ),
            (40, 10, 50, 40),
        ),
        (
            "x.xml",
            format_cvat('<box label="rust" xtl="30" ytl="20" xbr="60" ybr="30" rotation="90"/>'),
            (40, 10, 50, 40),
        ),
        (
            "x.xml",
            format_cvat('<ellipse label="rust" cx="45" cy="25" rx="15" ry="5" rotation="90"/>'),
            (40, 10, 50, 40),
        ),
        (
            "a.json",
            '{"shapes": [{"label": "rust", "shape_type": "circle", "points": [[30,20], [36,28]]}]}',
            (20, 10, 40, 30),
        ),
    ],
)
def test_rotated_and_round_shapes_give_their_bounds(path, text, expected):
    assert list_boxes(*collect({path: text})) == [("rust", *expected)]


def test_attributes_and_task_data_are_columns():
    box = LABEL_STUDIO_VALUES[0] | {"id": "r"}
    choice = {"id": "r", "from_name": "severity", "choices": ["3"]}
    _, annotations = collect(
        {"x.json": format_label_studio(box, choice, Farm="hill", farmerTel="7")}
    )
    assert annotations.columns["a.png#1.bmp"] == {"farm": "hill", "severity": "3"}


def test_label_studio_relation_is_ignored():
    tasks = json.loads(format_label_studio(*LABEL_STUDIO_VALUES))
    tasks[0]["annotations"][0]["result"].append({"from_id": 0, "to_id": 1, "type": "relation"})
    assert list_boxes(*collect({"x.json": json.dumps(tasks)})) == BOXES


@pytest.mark.parametrize(
    "contents",
    [
        {"x.json": json.dumps([{"image": "a.png", "label": FLAT_REGIONS, "disease": ["a", "b"]}])},
        {
            "x.csv": format_csv(
                ["image", "label", "disease"], ["a.png", json.dumps(FLAT_REGIONS), '["a", "b"]']
            )
        },
    ],
)
def test_flattened_region_choices_ask_for_the_json_export(contents):
    _, annotations = collect(contents, label_attribute="disease")
    assert "export the project as JSON" in annotations.rejected_files["a.png#1.bmp"]


@pytest.mark.parametrize(
    ("name", "value", "is_prediction"),
    [("score", 0.41, True), ("score", 3, False), ("score", 1, False), ("confidence", 87, True)],
)
def test_formats_share_one_rule_for_confidences(name, value, is_prediction):
    for contents in (
        {"a.json": json.dumps({"shapes": [LABELME_SHAPES[0] | {name: value}]})},
        {"x.csv": f"file,label,xmin,ymin,xmax,ymax,{name}\na.png,rust,10,5,40,45,{value}"},
        {"x.json": format_coco(BOXES[:1]).replace('"bbox"', f'"{name}": {value}, "bbox"')},
    ):
        assert ("a.png#1.bmp" in collect(contents)[1].rejected_files) == is_prediction


@pytest.mark.parametrize(
    ("id_attribute", "expected_ids", "expected_columns"),
    [
        (None, ["7", "7", "8"], {"farm"}),
        ("farm", ["hill", "vale", "vale"], {"farm", "plantid"}),
        ("none", [], {"farm", "plantid"}),
    ],
)
def test_attributes_give_ids_and_domains(id_attribute, expected_ids, expected_columns):
    header = "file,label,xmin,ymin,xmax,ymax,plantId,domain,farm\n"
    row = "{}.png,rust,10,5,40,45,{},field,{}\n"
    contents = {
        "x_train.csv": header + row.format("a", 7, "hill"),
        "x_val.csv": header + row.format("b", 7, "vale") + row.format("c", 8, "vale"),
    }
    _, annotations = collect(contents, ["a.png", "b.png", "c.png"], id_attribute=id_attribute)
    leaf_ids = [leaf_id for path in annotations.labels for leaf_id in annotations.leaf_ids[path]]
    assert list(map(strip_scope, leaf_ids)) == expected_ids
    assert len(set(leaf_ids)) == len(set(expected_ids))
    assert annotations.domains["a.png#1.bmp"] == "field"
    assert annotations.columns["a.png#1.bmp"].keys() == expected_columns


def test_roboflow_copies_need_a_class_in_common():
    paths = [f"{name}/1_jpg.rf.{index:032x}.png" for index, name in enumerate(["rust", "scab"])]
    assert not any(collect({}, paths)[1].leaf_ids.values())

    stems = [f"1_jpg.rf.{index:032x}" for index in range(2)]
    contents = {f"{stems[0]}.xml": format_voc(), f"{stems[1]}.xml": format_voc(BOXES[:1])}
    _, annotations = collect(contents, [f"{stem}.png" for stem in stems])
    assert len(annotations.labels) == 3
    assert set.intersection(*(annotations.leaf_ids[path] for path in annotations.labels))


@pytest.mark.parametrize("classes", [("rust", "scab"), ()])
def test_class_directories_stay_whole_beside_an_annotated_photo(classes):
    expected = {f"{label}/{name}.png": label for label in ("rust", "scab") for name in "bc"}
    _, annotations = collect({"misc/a.xml": format_voc()}, [*expected, "misc/a.png"], classes)
    assert annotations.labels.items() >= expected.items()
    assert ("misc/a.png#1.bmp" in annotations.labels) == bool(classes)


def test_attribute_can_be_the_label():
    _, annotations = collect({"x.xml": format_cvat(CVAT_SHAPES)}, label_attribute="severity")
    assert annotations.labels == {"a.png#2.bmp": "2"}


def test_repeated_box_has_both_labels():
    _, annotations = collect({"a.xml": format_voc([BOXES[0], ("scab", *BOXES[0][1:])])})
    assert list(map(annotations.get_labels, annotations.labels)) == [("rust", "scab")]


@pytest.mark.parametrize(
    "contents",
    [
        {"_classes.csv": "filename, rust, scab, Unlabeled\na.png, 1, 1, 0\n"},
        {"x.xml": format_cvat('<tag label="rust"/><tag label="scab"/>')},
        {"x.json": format_label_studio({"choices": ["scab", "rust"]})},
        {"a.json": '{"flags": {"rust": true, "scab": true, "healthy": false}, "shapes": []}'},
    ],
)
def test_export_of_whole_photo_labels_needs_no_option(contents):
    assert collect(contents)[1].get_labels("a.png") == ("rust", "scab")


def test_namesakes_take_the_boxes_and_the_split_of_their_own_directory():
    contents = {
        "train/labels/a.txt": format_yolo(BOXES),
        "valid/labels/a.txt": format_yolo(BOXES[1:]),
        "test/labels/b.txt": format_yolo(BOXES),
        "classes.txt": "rust\nscab",
    }
    photo_paths = ["train/images/a.png", "valid/images/a.png", "train/images/b.png"]
    _, annotations = collect(contents, photo_paths)
    assert {path: annotations.supplied_splits[path] for path in annotations.labels} == {
        "train/images/a.png#1.bmp": "train",
        "train/images/a.png#2.bmp": "train",
        "valid/images/a.png#1.bmp": "val",
    }
    assert list(annotations.unlabeled_files) == ["train/images/b.png"]
    assert list(annotations.rejected_files) == ["test/labels/b.txt"]


def test_voc_image_sets_give_the_split():
    contents = {f"Annotations/{name}.xml": format_voc(BOXES[:1]) for name in "ab"}
    contents |= {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/test.txt": "b\n"}
    _, annotations = collect(contents, ["JPEGImages/a.png", "JPEGImages/b.png"])
    assert [annotations.supplied_splits[path] for path in annotations.labels] == ["train", "test"]


def test_photos_in_class_directories_stay_whole():
    _, annotations = collect({"rust/a.xml": format_voc()}, ["rust/a.png", "healthy/b.png"])
    assert annotations.labels.items() >= {"rust/a.png": "rust", "healthy/b.png": "healthy"}.items()


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        ({"a.txt": format_yolo()}, "add data.yaml"),
        ({"a.txt": "5 .5 .5 .2 .2", "classes.txt": "rust"}, "class 5 has no name in classes.txt"),
        ({"a.txt": "0 .5 .5 .2 .2 .93", "classes.txt": "rust"}, "predictions are never used"),
    ],
)
def test_box_without_a_persons_label_is_rejected(contents, reason):
    assert reason in collect(contents)[1].rejected_files["a.png#1.bmp"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.xml": f'<!DOCTYPE a [<!ENTITY b "c">]>{format_voc()}'}, "XML entities"),
        ({"a.xml": format_voc()[:-20]}, "not valid Pascal VOC"),
        ({"a.xml": format_voc().replace(">40<", ">nan<")}, "not a finite number"),
        ({"x.json": format_coco()[:-20]}, "not valid COCO"),
        ({"x.json": format_coco(name="other.png")}, "other.png: no such photo"),
        ({"a.txt": "0 25 25 30 40"}, "line 1: its coordinates are not fractions"),
    ],
)
def test_unusable_export_is_an_error_that_names_the_cause(contents, message):
    with pytest.raises(PlantlabError, match=message):
        collect(contents)
