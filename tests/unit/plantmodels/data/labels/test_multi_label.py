import json

import pytest

from plantmodels.data.config import DataConfig
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.multi_label import split_labels
from tests.support.annotations import create_manifest, create_source

FLAGS = """\
id,predominant_stress,miner,rust,severity
1,0,0,0,0
2,1,1,0,1
3,2,0,1,2.0
4,2,1,1,3
5,1,1,1,3
6,,,,
"""


def collect(text, classes=(), **options):
    source = create_source(*(f"{number}.jpg" for number in range(1, 7)))
    file = AnnotationFile("sheet", text.encode(), **options)
    return collect_annotations(source, create_manifest(*classes), DataConfig(), file)


def get_labels(annotations):
    return {path: annotations.get_labels(path) for path in annotations.labels}


@pytest.mark.parametrize("separator", [";", "; ", "|", ", ", ",", " ", " + ", " and ", "/"])
def test_cell_with_two_classes_gives_both(separator):
    text = f'file,label\n1.jpg,rust\n2.jpg,leaf scab\n3.jpg,"rust{separator}leaf scab"\n'
    assert get_labels(collect(text))["3.jpg"] == ("rust", "leaf scab")


@pytest.mark.parametrize("name", ["Early blight", "Pepper, bell", "Pepper healthy", "1,5"])
def test_name_is_not_split_unless_every_part_is_a_disease(name):
    names = [name, "blight", "Pepper", "healthy", "1", "5"]
    assert split_labels(names, (), allow_new=True)[name] == (name,)


@pytest.mark.parametrize("cell", ["rust scab", "scab;rust"])
def test_declared_joined_class_is_kept(cell):
    annotations = collect(f"file,label\n1.jpg,{cell}\n", classes=["rust", "scab", "rust scab"])
    assert get_labels(annotations) == {"1.jpg": ("rust scab",)}


def test_flags_give_their_classes_with_the_predominant_one_first():
    summary = []
    annotations = collect(FLAGS, value_column="miner,rust", on_summary=summary.extend)
    assert get_labels(annotations) == {
        "1.jpg": ("healthy",),
        "2.jpg": ("miner",),
        "3.jpg": ("rust",),
        "4.jpg": ("rust", "miner"),
        "5.jpg": ("miner", "rust"),
    }
    assert annotations.columns["3.jpg"] == {"predominant_stress": "2", "severity": "2"}
    assert "labelled 'healthy'" in "".join(summary)


def test_row_of_zeros_is_not_healthy_beside_a_healthy_flag():
    text = "file,healthy,rust,scab\n1.jpg,0,0,0\n2.jpg,1,0,0\n3.jpg,0,1,1\n"
    assert "1.jpg" not in collect(text, value_column="healthy,rust,scab").labels
    assert "1.jpg" not in collect(text, value_column="rust,scab").labels


def test_rows_of_one_image_give_the_same_labels_in_any_order():
    rows = ["1.jpg,scab", "1.jpg,rust", "1.jpg,mildew", "1.jpg,scab"]
    for ordered_rows in (rows, rows[::-1]):
        annotations = collect("\n".join(["file,label", *ordered_rows]))
        assert get_labels(annotations) == {"1.jpg": ("scab", "mildew", "rust")}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.jpg,healthy\n1.jpg,rust\n",
        "file,label\n1.jpg,healthy;rust\n",
        "file,label,annotator\n1.jpg,scab,ann\n1.jpg,rust,bo\n",
    ],
)
def test_contradictory_labels_are_rejected(text):
    assert "labels it" in collect(text).rejected_files["1.jpg"]


def test_healthy_box_beside_a_diseased_one_gives_the_disease():
    text = "file,label,xmin,ymin\n1.jpg,healthy,0,0\n1.jpg,healthy,5,5\n1.jpg,rust,9,9\n"
    annotations = collect(text)
    assert get_labels(annotations) == {"1.jpg": ("rust",)}
    assert annotations.columns == {}


def test_label_studio_choices_combine_within_an_annotation_only():
    def create_task(path, *choice_lists):
        results = [{"result": [{"value": {"choices": choices}}]} for choices in choice_lists]
        return {"data": {"image": path}, "annotations": results}

    tasks = [create_task("1.jpg", ["scab", "rust"]), create_task("2.jpg", ["scab"], ["rust"])]
    assert get_labels(collect(json.dumps(tasks))) == {"1.jpg": ("rust", "scab")}


def test_image_is_held_if_one_of_its_classes_is_undeclared():
    annotations = collect("file,label\n1.jpg,rust;scab\n", classes=["rust", "healthy"])
    assert annotations.held_files == {"1.jpg": ("rust;scab",)}
