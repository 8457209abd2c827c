"""The inputs and outputs of a loaded model."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from plantlab.models import Model
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.severity_head import SeverityHead
from plantmodels.inference.torch_predictor import TorchPredictor
from plantmodels.inference.trained_model import TrainedModel
from tests.support.inference import GOLDEN_DIRECTORY, SAVED_MODEL_DIRECTORY

IMAGE_PATH = GOLDEN_DIRECTORY / "images" / "synthetic_yellow_patches.png"
ORIENTATION_TAG = 0x0112


@pytest.fixture(scope="module")
def model():
    trained_model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    return Model(TorchPredictor(trained_model), trained_model)


def open_rotated_image(image):
    """Return `image` from a file that stores it on its side, with an EXIF orientation."""
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    buffer = io.BytesIO()
    image.transpose(Image.Transpose.ROTATE_90).save(buffer, "PNG", exif=exif)
    return Image.open(buffer)


def test_every_kind_of_input_gives_the_same_result(model):
    image = Image.open(IMAGE_PATH).convert("RGB")
    array = np.asarray(image)
    inputs = [
        *(
            IMAGE_PATH,
            str(IMAGE_PATH),
            IMAGE_PATH.read_bytes(),
            io.BytesIO(IMAGE_PATH.read_bytes()),
        ),
        *(image, image.convert("RGBA"), open_rotated_image(image)),
        *(array, array / 255, array.astype(int), torch.tensor(array), array[None]),
        pd.Series([str(IMAGE_PATH)]),
    ]

    expected, *others = [
        prediction for item in inputs for prediction in model.predict(item, probabilities=True)
    ]

    assert expected.label == "synthetic_yellow_patches"
    assert list(expected.probabilities) == model.classes
    assert [other.probabilities for other in others] == [expected.probabilities] * len(inputs[1:])


@pytest.mark.parametrize(
    ("image", "expected_text"),
    [
        (np.zeros((3, 64, 64), np.uint8), r"(3, 64, 64)"),
        (np.full((64, 64, 3), -0.5), "floats from 0 to 1"),
        (np.full((64, 64, 3), np.nan), "floats from 0 to 1"),
        (b"text", "not an image"),
        ("absent.jpg", "no such file"),
        (None, "shape ()"),
    ],
)
def test_bad_image_is_reported_in_its_own_row(model, image, expected_text):
    bad, good = model.predict([image, IMAGE_PATH])

    assert (bad.status, good.status) == ("unreadable", "ok")
    assert expected_text in bad.error


def test_directory_gives_a_table_with_embeddings(model):
    table = pd.DataFrame(model.predict(IMAGE_PATH.parent, embeddings=True))

    assert table["path"].tolist() == sorted(map(str, IMAGE_PATH.parent.iterdir()))
    embeddings = np.stack(table[table["error"] == ""]["embedding"])
    assert len(np.unique(embeddings, axis=0)) == len(table) - 1


def test_label_rule_and_severity_survive_saving(model, tmp_path):
    (plain,) = model.predict(IMAGE_PATH, embeddings=True)
    size = len(plain.embedding)
    tensors = {"mean": torch.zeros(size), "weights": torch.zeros(1, size, 1)}
    head = SeverityHead(["low", "mid", "high"], tensors | {"cut_points": torch.tensor([-2.0, 2])})
    rule = LabelRule((2, 3), threshold=1e-9)
    replace(model.trained_model, label_rule=rule, severity_head=head).save(tmp_path)

    (prediction,) = Model(TrainedModel.load(tmp_path)).predict(IMAGE_PATH)

    assert (prediction.label, prediction.severity) == (plain.label, "mid")
    assert prediction.additional_labels == (model.classes[2],)
