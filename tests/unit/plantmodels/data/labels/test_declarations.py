"""What becomes a class, in a first version and after it."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.inbox import collect_inbox_annotations
from plantmodels.data.labels.placeholders import is_placeholder
from plantmodels.data.labels.public_datasets import PLANTDOC_CLASS_MAP
from plantmodels.data.sources import create_directory_source, is_image_path
from tests.support.annotations import create_manifest, create_source
from tests.support.images import encode_image

YOLO_BOX = "0 0.5 0.5 0.9 0.9\n"
VOC_BOX = "<annotation><object><name>rust</name><bndbox></bndbox></object></annotation>"
COCO_BOXES = json.dumps({"annotations": [{"bbox": [1, 2, 3, 4]}], "categories": [{"name": "rust"}]})


def collect_first_version(source, labels=None, **config_values):
    return collect_annotations(source, create_manifest(), DataConfig(**config_values), labels)


def encode_noise_image(color_count, image_format="PNG"):
    """Return a grayscale image file with `color_count` levels; a mask has only a few."""
    indices = np.random.default_rng(0).integers(color_count, size=(16, 16))
    pixels = indices * (255 // max(1, color_count - 1))
    return encode_image(Image.fromarray(pixels.astype(np.uint8)), image_format, quality=90)


DIRECTORY_NAMES = st.sampled_from(["rust", "Healthy", "scab", "EB", "train"]) | st.text(
    "abr 1-", min_size=1, max_size=4
)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(DIRECTORY_NAMES, max_size=4), min_size=1, max_size=8),
    st.sampled_from(["auto", "outer", "inner", "both"]),
    st.booleans(),
)
def test_only_declared_classes_are_assigned_and_no_image_is_dropped(layout, class_folder, is_inbox):
    paths = ["/".join([*names, f"{index}.jpg"]) for index, names in enumerate(layout)]
    source = create_source("rust/x.jpg", *paths)
    manifest = create_manifest("rust", "healthy")
    config = DataConfig(class_folder=class_folder, classes=("scab",), aliases={"EB": "blight"})
    if is_inbox:
        annotations = collect_inbox_annotations(source, ClassPolicy(manifest, config))
    else:
        annotations = collect_annotations(source, manifest, config)
    assert set(annotations.labels.values()) <= {"rust", "healthy", "scab", "blight"}
    assert sorted(
        [*annotations.labels, *annotations.held_files, *annotations.unlabeled_files]
    ) == sorted(source.files)


@pytest.mark.parametrize("manifest", [create_manifest(), create_manifest("rust", "scab")])
def test_declared_classes_select_the_directory_level(manifest):
    source = create_source("A/wet/rust/1.jpg", "B/scab/day 1/2.jpg", "B/dry/canker/3.jpg")
    annotations = collect_annotations(source, manifest, DataConfig(classes=("rust", "scab")))
    assert annotations.labels == {"A/wet/rust/1.jpg": "rust", "B/scab/day 1/2.jpg": "scab"}
    assert annotations.held_files == {"B/dry/canker/3.jpg": ("canker", "dry", "B")}


def test_crop_directory_is_not_the_plantdoc_healthy_class():
    source = create_source("Tomato leaf/canker/1.jpg", "Tomato leaf/2.jpg")
    annotations = collect_annotations(source, create_manifest("Tomato___healthy"), DataConfig())
    assert annotations.labels == {"Tomato leaf/2.jpg": "Tomato___healthy"}


def test_public_dataset_declares_its_classes():
    source = create_source("Apple___Apple_scab/1.jpg")
    annotations = collect_annotations(
        source, create_manifest("rust"), DataConfig(), declare_all=True
    )
    assert list(annotations.labels.values()) == ["Apple___Apple_scab"]


@pytest.mark.parametrize(
    "name",
    [
        *("no_label", "Unlabeled images", "_unsorted", "to be labelled", "needs-review", "TODO"),
        *("New folder (2)", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#ЗНАЧ!", "Err:502", "#####"),
        *("not sure", "Don't know", "skip", "rust?", "???", "--", "<NA>", "None", "-1"),
    ],
)
def test_placeholder_is_recognized(name):
    assert is_placeholder(name, ["0", "1"])


def test_real_classes_are_not_placeholders():
    names = ["healthy", "no disease", "not healthy", "other", "unhealthy", "++", "#1", "-1", "0"]
    names += ["N deficiency", "Unknown virus", "check", "nodata rot", "晚疫病", *PLANTDOC_CLASS_MAP]
    assert [name for name in names if is_placeholder(name, names)] == []


def test_first_version_holds_placeholders_unless_declared():
    names = ["rust", "healthy", "#REF!", "not sure", "unknown"]
    rows = "".join(f"{index}.jpg,{name}\n" for index, name in enumerate(names))
    label_file = AnnotationFile("a.csv", f"file,label\n{rows}".encode())
    source = create_source(*(f"{index}.jpg" for index in range(5)))
    annotations = collect_first_version(source, label_file, aliases={"unknown": "other"})
    assert annotations.labels == {"0.jpg": "rust", "1.jpg": "healthy", "4.jpg": "other"}
    assert annotations.held_files == {"2.jpg": ("#REF!",), "3.jpg": ("not sure",)}


def test_first_version_holds_a_class_with_no_training_image():
    expected_labels = {
        "train/rust/1.jpg": "rust",
        "train/scab/1.jpg": "scab",
        "val/Rust/1.jpg": "Rust",
    }
    annotations = collect_first_version(create_source(*expected_labels, "test/0/1.jpg"))
    assert annotations.source_labels == expected_labels
    assert "only among the held-out" in annotations.rejected_files["test/0/1.jpg"]


@pytest.mark.parametrize("manifest", [create_manifest(), create_manifest("rust", "scab")])
@pytest.mark.parametrize(
    ("format_name", "paths", "contents"),
    [
        ("YOLO", ["train/images/a.jpg"], {"train/labels/a.txt": YOLO_BOX}),
        ("YOLO", ["obj_a/a.jpg", "obj_b/b.jpg"], {"obj_a/a.txt": YOLO_BOX, "obj.names": "rust"}),
        ("VOC", ["JPEGImages/a.jpg"], {"Annotations/a.xml": VOC_BOX}),
        ("VOC", ["a.jpg"], {"a.xml": VOC_BOX}),
        ("COCO", ["train2017/a.jpg", "val2017/b.jpg"], {"annotations/all.json": COCO_BOXES}),
        ("LabelMe", ["day1/a.jpg", "day2/b.jpg"], {"day1/a.json": '{"shape_type": "polygon"}'}),
        ("CSV", ["train/a.jpg"], {"train/boxes.csv": "filename,class,xmin,ymin\n"}),
        ("segmentation", ["images/a.jpg"], {"masks/a_mask.png": encode_noise_image(3)}),
        ("segmentation", ["images/a.jpg"], {"gt/a.jpg": encode_noise_image(2, "JPEG")}),
    ],
)
def test_detection_layout_is_rejected_with_its_format_name(manifest, format_name, paths, contents):
    with pytest.raises(PlantlabError, match=format_name):
        collect_annotations(create_source(*paths, contents=contents), manifest, DataConfig())


@pytest.mark.parametrize(
    "contents",
    [
        {"rust/a.xml": VOC_BOX},
        {"boxes.csv": "file,class,xmin\na.jpg,rust,3\n"},
        {"sizes.txt": "1 60.0 27.0 325.0 304.0\n"},
        {"rust/a.txt": YOLO_BOX, "data.yaml": "nc: 1\nnames:\n  0: rust\n"},
        {"rust/masks/a.png": encode_noise_image(2), "healthy/masks/a.png": encode_noise_image(1)},
    ],
)
def test_class_directories_may_contain_detection_annotations(contents):
    annotations = collect_first_version(
        create_source("rust/a.jpg", "healthy/a.jpg", contents=contents)
    )
    labels = {path: name for path, name in annotations.labels.items() if is_image_path(path)}
    assert labels == {"rust/a.jpg": "rust", "healthy/a.jpg": "healthy"}


def test_masks_that_mirror_the_class_directories_are_rejected():
    expected_labels = {"images/rust/a.jpg": "rust", "images/scab/b.jpg": "scab"}
    masks = dict.fromkeys(["masks/rust/a.png", "masks/scab/b.png"], encode_noise_image(2))
    annotations = collect_first_version(create_source(*expected_labels, contents=masks))
    assert annotations.labels == expected_labels
    assert annotations.rejected_files.keys() == masks.keys()


def test_masks_beside_their_images_are_rejected():
    expected_labels = {"rust/a.jpg": "rust", "scab/b.jpg": "scab", "scab/b_turned.png": "scab"}
    masks = dict.fromkeys(["rust/a_mask.png", "scab/b.png"], encode_noise_image(2))
    contents = masks | {"scab/b_turned.png": encode_noise_image(256)}
    annotations = collect_first_version(create_source(*expected_labels, contents=contents))
    assert annotations.labels == expected_labels
    assert annotations.rejected_files.keys() == masks.keys()


@pytest.mark.parametrize(("classes", "expected_split"), [((), ""), (("rust", "scab"), "test")])
def test_later_annotation_file_named_test_holds_its_images_out(classes, expected_split):
    labels = AnnotationFile("Test.csv", b"file,label\na.jpg,rust\nb.jpg,scab\n")
    source = create_source("a.jpg", "b.jpg")
    annotations = collect_annotations(source, create_manifest(*classes), DataConfig(), labels)
    assert annotations.supplied_splits == {"a.jpg": expected_split, "b.jpg": expected_split}


def test_png_images_with_shared_names_are_not_masks():
    source = create_source("rust/a.jpg", contents={"healthy/a.png": encode_noise_image(256)})
    assert collect_first_version(source).rejected_files == {}


@pytest.mark.parametrize(
    ("name", "format_name"), [("plantdoc-boxes", "Pascal VOC"), ("coffee-lesions", "segmentation")]
)
def test_public_detection_dataset_has_no_class_directories(
    real_images_directory, name, format_name
):
    with pytest.raises(PlantlabError, match=format_name):
        collect_first_version(create_directory_source(real_images_directory / name))
