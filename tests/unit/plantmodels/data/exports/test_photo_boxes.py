import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.exports.photo_boxes import iterate_photo_boxes
from tests.support.exports import BOXES, create_photo, format_voc, format_yolo


@pytest.fixture
def photos(tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    (directory / "a.png").write_bytes(create_photo())
    return directory


def test_crops_are_those_that_training_reads(dataset, photos):
    (photos / "a.xml").write_text(format_voc())
    records = dataset.add_source(photos).manifest.records
    expected = {
        (record.box, record.label, data) for record, data in dataset.store.read_images(records)
    }
    for location in (photos, photos / "a.png"):
        boxes = iterate_photo_boxes([location])
        assert {(item.box, item.label, item.read_crop()) for item in boxes} == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("boxes.csv", "image,x,y,width,height\na.png,10,5,30,40\na.png,50,10,40,20\n"),
        ("boxes.csv", 'image_id,bbox\na,"[10, 5, 30, 40]"\na,"[50, 10, 40, 20]"\n'),
        ("a.txt", format_yolo().replace("\r", " 0.9")),
    ],
)
def test_separate_boxes_need_no_labels(photos, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    boxes = list(iterate_photo_boxes([photos], tmp_path / name))
    assert [item[:3] for item in boxes] == [(photos / "a.png", box[1:], "") for box in BOXES]


def test_photo_without_a_box_is_reported(photos):
    with pytest.raises(PlantlabError, match="has no boxes"):
        list(iterate_photo_boxes([photos]))
    (photos / "a.xml").write_text(format_voc([]))
    [item] = iterate_photo_boxes([photos])
    with pytest.raises(PlantlabError, match="it has no box"):
        item.read_crop()
