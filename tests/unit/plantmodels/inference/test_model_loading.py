"""Invalid and empty inputs of saved and exported models."""

import json
import re

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.inference.onnx_predictor import OnnxPredictor
from plantmodels.inference.trained_model import FORMAT_VERSION, TrainedModel
from tests.support.inference import SAVED_MODEL_DIRECTORY


def test_directory_without_metadata_is_rejected(tmp_path):
    with pytest.raises(PlantlabError, match=re.escape(str(tmp_path))):
        TrainedModel.load(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(PlantlabError, match=f"format.* {FORMAT_VERSION + 1}"):
        TrainedModel.load(tmp_path)


def test_empty_batch_gives_empty_predictions():
    assert TrainedModel.load(SAVED_MODEL_DIRECTORY).predict_batch([]).labels == []


@pytest.mark.parametrize("filename", ["model.json", "missing.onnx"])
def test_onnx_predictor_rejects_other_files(filename):
    with pytest.raises(PlantlabError, match=filename):
        OnnxPredictor(SAVED_MODEL_DIRECTORY / filename)
