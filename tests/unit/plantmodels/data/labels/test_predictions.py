"""The output of `plantlab predict` is never read as labels."""

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.annotation_files import AnnotationFile, read_annotation_file
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.predictions import PREDICTION_STATUSES
from plantmodels.inference import predictions

PATH_INDEX = PathIndex(["a.jpg", "b.jpg"])


@pytest.mark.parametrize("label_column", [None, "label"])
@pytest.mark.parametrize(
    "text",
    [
        "path,label,confidence,status,error\na.jpg,rust,0.9731,ok,\nb.jpg,,,unreadable,empty\n",
        "path,label,confidence,status,error,explanation\na.jpg,rust,0.5000,unsure,,maps/a.png\n",
        "Run 3\n\nStatus;Label;Path;Confidence\nok;rust;a.jpg;1\nok;scab;b.jpg;0,97\n",
        "path,label,confidence\na.jpg,rust,0.9731\nb.jpg,scab,0.88\n",
        "path,label,status,error\na.jpg,rust,ok,\n",
        "path,label,score,state\na.jpg,rust,97.31%,ok\nb.jpg,scab,41.20%,unfamiliar\n",
        "a.jpg,rust,0.9731,ok,\nb.jpg,scab,0.4120,unsure,\n",
    ],
)
def test_predictions_are_rejected_as_labels(text, label_column):
    with pytest.raises(PlantlabError, match="predictions"):
        read_annotation_file(
            AnnotationFile("a.csv", text.encode(), label_column), "label", PATH_INDEX
        )


@pytest.mark.parametrize(
    "text",
    [
        "path,label,confidence,status\na.jpg,rust,high,done\n",
        "path,label,confidence\na.jpg,rust,0.8\n",
        "path,label,status\na.jpg,rust,ok\n",
        "path,area,label,check\na.jpg,0.1234,rust,ok\n",
        "path,label,lesion area\na.jpg,rust,0.1234\n",
    ],
)
def test_manual_confidence_and_status_columns_are_accepted(text):
    (row,) = read_annotation_file(AnnotationFile("a.csv", text.encode()), "label", PATH_INDEX)
    assert row.values["label"] == "rust"


def test_statuses_match_inference():
    expected = {
        predictions.STATUS_OK,
        predictions.STATUS_UNSURE,
        predictions.STATUS_UNFAMILIAR,
        predictions.STATUS_UNREADABLE,
    }
    assert expected == PREDICTION_STATUSES
