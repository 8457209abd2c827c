import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from plantmodels.config import DecodeSpec
from plantmodels.data import crops, edits
from plantmodels.data.cache import PixelCache
from plantmodels.data.config import DataConfig
from plantmodels.data.crops import PhotoCropper, Region
from plantmodels.data.decoding.decoder import UnreadableImageError, decode_square
from plantmodels.data.export import export_images
from plantmodels.data.ingestion import ingest_images
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.exports import expand_export
from plantmodels.data.manifest import REMOVED, Manifest
from plantmodels.data.merge import merge_manifests
from plantmodels.data.record_index import RecordIndex
from tests.support.annotations import create_source
from tests.support.dataset_builder import draw_leaves, encode_jpeg
from tests.support.exports import BOXES, create_photo, format_voc
from tests.support.images import encode_image

PHOTO = create_photo()
MOVED_BOXES = [("scab", *BOXES[0][1:]), ("scab", 55, 10, 95, 30)]


def create_export(boxes=BOXES, name="a", photo=PHOTO):
    return {f"{name}.png": photo, f"{name}.xml": format_voc(boxes, size=(0, 0)).encode()}


def list_boxes(manifest):
    return sorted((record.label, *record.box) for record in manifest.records)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_box_of_the_stored_or_the_upright_pixels_gives_the_same_crop(orientation):
    image = Image.new("RGB", (100, 50))
    image.paste("white", (10, 5, 40, 25))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_image(image, "JPEG", exif=exif, quality=100)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("L")
    expected = upright.point(lambda value: value > 128).getbbox()
    cropper = PhotoCropper(lambda: data)
    assert cropper.locate_region(Region((10, 5, 40, 25), frame=(100, 50))) == expected
    assert cropper.locate_region(Region(expected, frame=(50, 100))) == expected
    assert np.asarray(Image.open(io.BytesIO(cropper.encode_crop(expected)))).min() > 200


def test_box_is_clipped_and_follows_a_resized_photo():
    cropper = PhotoCropper(lambda: PHOTO)
    assert cropper.locate_region(Region((-5, 30, 40, 55))) == (0, 30, 40, 50)
    assert cropper.locate_region(Region((40, 20, 80, 100), frame=(400, 200))) == (10, 5, 20, 25)


@pytest.mark.parametrize(
    ("region", "reason"),
    [
        (Region((10, 10, 15, 40)), "under 8 pixels"),
        (Region((90, 10, 150, 40)), "outside the photo"),
        (Region((0, 0, 20, 20), frame=(50, 100)), "may have been rotated"),
        (Region((0, 0, 200, 200), frame=(416, 416)), "does not contain its box"),
    ],
)
def test_unusable_box_has_a_reason(region, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        PhotoCropper(lambda: PHOTO).locate_region(region)


def test_photo_is_stored_and_decoded_once(dataset, monkeypatch, tmp_path):
    decoded_files = []
    decode_image = crops.decode_image
    monkeypatch.setattr(
        crops,
        "decode_image",
        lambda data, size: decoded_files.append(data) or decode_image(data, size),
    )
    manifest = dataset.add_files(create_export()).manifest
    assert dataset.add_files(create_export()).manifest == manifest
    assert decoded_files == [PHOTO]
    shards = b"".join(path.read_bytes() for path in dataset.store.directory.glob("shards/*"))
    assert shards.count(PHOTO) == 1
    assert len(shards) < len(PHOTO) + 1500

    pixels = PixelCache(dataset.store, tmp_path).load_pixels(manifest.records, DecodeSpec(16))
    assert decoded_files == [PHOTO] * 2
    for record, array in zip(manifest.records, pixels, strict=True):
        expected = Image.open(io.BytesIO(PHOTO)).crop(record.box)
        assert np.array_equal(dataset.open_image(record), expected)
        assert np.array_equal(array, decode_square(encode_image(expected, "PNG"), DecodeSpec(16)))


def test_known_photo_is_not_read_again(dataset):
    result = dataset.add_files(create_export())
    source = replace(create_source(contents=create_export()), origin="memory")
    source.files["a.png"] = lambda: pytest.fail("the photo was read")
    source = expand_export(source, ClassPolicy(result.manifest, DataConfig()))
    annotations = collect_annotations(source, result.manifest, DataConfig())
    source = replace(source, hashes={"a.png": result.hashes_by_path["a.png"]})
    assert (
        ingest_images(source, annotations, dataset.cache, DataConfig().split).manifest
        == result.manifest
    )


def test_corrected_export_replaces_its_crops(dataset):
    first = dataset.add_files(create_export()).manifest
    second = dataset.add_files(create_export(MOVED_BOXES)).manifest
    assert list_boxes(second) == MOVED_BOXES
    assert len({(record.group, record.split) for record in second.all_records}) == 1
    [photo] = (record for record in second.all_records if not record.photo_sha256)
    for record in second.records:
        assert dataset.store.list_photo_shards(record.shard) == {photo.shard}

    dataset.apply_edit(edits.restore_version, first)
    assert list_boxes(dataset.add_files(create_export(MOVED_BOXES)).manifest) == BOXES
    files = create_export([]) | create_export(BOXES[:1], "b", create_photo(1))
    assert [record.path for record in dataset.add_files(files).manifest.records] == ["b.png#1.bmp"]


@pytest.mark.parametrize(
    ("annotation_files", "expected_count"), [({}, 0), ({"a.xml": b"<annotation><object>"}, 2)]
)
def test_deleted_annotation_file_removes_its_crops_and_a_malformed_one_does_not(
    dataset, annotation_files, expected_count
):
    other_files = create_export(BOXES, "b", create_photo(1))
    dataset.add_files(create_export() | other_files)
    manifest = dataset.add_files({"a.png": PHOTO} | annotation_files | other_files).manifest
    assert sum(record.path.startswith("a.png") for record in manifest.records) == expected_count


def test_export_at_another_path_replaces_a_removed_one(dataset):
    first = dataset.add_files(create_export()).manifest
    dataset.apply_edit(edits.remove_images, first.records)
    boxes = [BOXES[0], MOVED_BOXES[1]]
    files = create_export(boxes)
    manifest = dataset.add_files(files, origin="new", restorable_reasons=[REMOVED]).manifest
    assert list_boxes(manifest) == boxes
    assert {record.origin for record in manifest.records} == {"new"}


def test_other_photo_at_the_same_path_removes_no_crop(dataset):
    dataset.add_files(create_export())
    assert len(dataset.add_files(create_export(photo=create_photo(1))).manifest.records) == 4


def test_crops_share_a_group_with_their_photo_and_its_copies(dataset):
    leaf, other_leaf = draw_leaves(2, seed=5)
    photo = encode_jpeg(leaf)
    dataset.add_files(create_export(photo=photo), origin="first")
    copy = encode_jpeg(ImageOps.mirror(leaf).resize((110, 110)))
    dataset.add_files(create_export([("rust", 60, 60, 100, 100)], photo=copy), origin="copy")
    files = {"rust/whole.jpg": photo, "rust/other.jpg": encode_jpeg(other_leaf)}
    records = dataset.add_files(files, origin="whole").manifest.records
    related_records = [record for record in records if record.path != "rust/other.jpg"]
    assert len(related_records) == 4
    assert len({(record.group, record.split) for record in related_records}) == 1


def test_roboflow_copies_share_a_group(dataset):
    files = {}
    for seed, name in enumerate(["a", "a", "a", "b"]):
        files |= create_export(BOXES, f"train/{name}_jpg.rf.{seed:032x}", create_photo(seed))
    records = dataset.add_files(files).manifest.records
    assert len({record.group for record in records if "/a_jpg" in record.path}) == 1


def test_photo_selects_its_crops(dataset):
    manifest = dataset.add_files(
        create_export() | create_export(BOXES, "b", create_photo(1))
    ).manifest
    records = RecordIndex(manifest.records).select_records(["a.png", "b.png#2"], None, None)
    assert sorted(record.path for record in records) == [
        "a.png#1.bmp",
        "a.png#2.bmp",
        "b.png#2.bmp",
    ]


def test_checked_out_crops_are_the_same_images(dataset, tmp_path):
    manifest = dataset.add_files(create_export()).manifest
    assert len(list(export_images(dataset.store, manifest, tmp_path))) == 2
    assert dataset.add_source(tmp_path).manifest.id == manifest.id


def test_merge_keeps_a_photo_that_one_clone_added_whole(dataset, create_dataset):
    cropped = dataset.add_files(create_export()).manifest
    whole = create_dataset().add_files({"rust/a.png": PHOTO}).manifest
    for sides in ((cropped, whole), (whole, cropped)):
        manifest, _ = merge_manifests(Manifest([]), *sides, dataset.cache)
        assert len(manifest.records) == 3
        assert len({record.group for record in manifest.records}) == 1
