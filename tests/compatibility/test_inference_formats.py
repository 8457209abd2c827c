"""Saved models, exports, predictions and gate decisions, against files from release 7e87027."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from starlette.testclient import TestClient

from plantmodels.data.decoding.decoder import decode_square
from plantmodels.evaluation.config import GateConfig
from plantmodels.evaluation.gate import evaluate_challenger
from plantmodels.inference.onnx_export import create_export_metadata
from plantmodels.inference.onnx_predictor import OnnxPredictor
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training.warm_start import resize_classifier_head
from tasks.registry import loading
from tasks.registry.export import ParityCheck
from tasks.serving.app import create_application
from tasks.serving.reloader import LoadedModel
from tests.support.gate_simulation import create_predictions, create_records
from tests.support.inference import COMPATIBILITY_DIRECTORY, GOLDEN_DIRECTORY, SAVED_MODEL_DIRECTORY

IMAGE_DIRECTORY = GOLDEN_DIRECTORY / "images"
TOLERANCE = 1e-3  # CPUs differ in the order of floating-point operations


@pytest.fixture(scope="module")
def model():
    return TrainedModel.load(SAVED_MODEL_DIRECTORY)


def read_golden_json(name):
    return json.loads((GOLDEN_DIRECTORY / name).read_text())


def assert_json_close(actual, expected):
    """Assert equal structure, keys and strings, and equal numbers within TOLERANCE."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_json_close(actual[key], expected[key])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE)
    else:
        assert actual == expected


def parse_prediction_csv(text):
    rows = list(csv.DictReader(text.splitlines()))
    return [row | {"confidence": float(row["confidence"] or -1)} for row in rows]


def test_format_1_model_gives_same_predictions():
    model = TrainedModel.load(COMPATIBILITY_DIRECTORY / "model-format-1")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), dtype=np.uint8)
    predictions = model.predict_batch(pixels)
    expected = [[0.0149, 0.0131, 0.3873, 0.5847], [0.0154, 0.018, 0.4635, 0.5031]]
    np.testing.assert_allclose(predictions.probabilities, expected, atol=2e-4)
    assert list(predictions.statuses) == ["unsure", "unsure"]


def test_format_1_model_supports_warm_start():
    model = TrainedModel.load(COMPATIBILITY_DIRECTORY / "model-format-1")
    assert resize_classifier_head(model, [*model.classes, "new"]).head.out_features == 5


@pytest.mark.parametrize("backend_name", ["torch", "onnx"])
def test_format_2_model_and_its_export_give_same_predictions(model, backend_name):
    backend = model
    if backend_name == "onnx":
        backend = OnnxPredictor(GOLDEN_DIRECTORY / "export" / "model.onnx")
    for filename, expected in read_golden_json("predictions.json").items():
        data = (IMAGE_DIRECTORY / filename).read_bytes()
        predictions = backend.predict_batch([decode_square(data, backend.decode_spec)])
        actual = {
            "probabilities": predictions.probabilities[0].tolist(),
            "novelty": float(predictions.ood_scores[0]),
            "status": predictions.statuses[0],
        }
        assert_json_close(actual, expected)


def test_saved_model_keeps_the_content_of_format_2(model, tmp_path):
    model.save(tmp_path)

    expected_metadata = json.loads((SAVED_MODEL_DIRECTORY / "model.json").read_text())
    expected_metadata["format"] = 5
    expected_metadata["preprocessing"]["framing"] = "center"
    assert json.loads((tmp_path / "model.json").read_text()).items() >= expected_metadata.items()
    for filename in ("weights.safetensors", "calibration.safetensors"):
        expected = load_file(SAVED_MODEL_DIRECTORY / filename)
        torch.testing.assert_close(load_file(tmp_path / filename), expected, rtol=0, atol=0)


def test_export_metadata_keeps_its_keys(model):
    expected = read_golden_json("export/model.json")
    expected_file = expected["files"]["model.onnx"]
    parity = ParityCheck(
        image_count=60, label_agreement=1, ood_agreement=1, accuracy=46 / 60, accuracy_drop=0
    )
    assert {"kind": "float32", **parity.to_dict()} == expected_file
    registry_fields = {key: expected[key] for key in ("name", "version", "files")}
    expected["format"] = 2
    expected["preprocessing"]["framing"] = "center"
    assert (create_export_metadata(model) | registry_fields).items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "filename"),
    [
        ([], "predict.csv"),
        (["--explain", "maps"], "predict-explain.csv"),
        (["--onnx", GOLDEN_DIRECTORY / "export" / "model.onnx"], "predict.csv"),
    ],
    ids=["torch", "explain", "onnx"],
)
def test_predict_prints_same_csv(model, empty_workspace, monkeypatch, options, filename):
    monkeypatch.setattr(loading, "load_registered_model", lambda *_: ("1", model))
    shutil.copytree(IMAGE_DIRECTORY, empty_workspace.root / "images")
    expected = (GOLDEN_DIRECTORY / filename).read_text()

    actual = empty_workspace.run("predict", "images", *options).stdout

    assert actual.splitlines()[0] == expected.splitlines()[0]
    assert_json_close(parse_prediction_csv(actual), parse_prediction_csv(expected))


def test_http_responses_keep_their_keys(model):
    expected = read_golden_json("http.json")
    image = (IMAGE_DIRECTORY / "synthetic_brown_spots.png").read_bytes()
    application = create_application(SimpleNamespace(current=LoadedModel("1", model, 1, 1)))

    with TestClient(application, base_url="http://localhost") as client:
        assert client.get("/health").json() == expected["health"]
        assert_json_close(client.post("/predict", content=image).json(), expected["predict"])
        assert client.post("/predict", content=b"not an image").json() == expected["unreadable"]
        explained = client.post("/predict?explain=true", content=image).json()
    assert set(explained) == set(expected["explain_keys"])


def test_gate_decision_keeps_its_keys_and_numbers():
    records = create_records("lab", 40) + create_records("field", 20)
    labels = [record.label for record in records]
    incumbent_labels = [label if index % 3 else "a" for index, label in enumerate(labels)]
    batches = {"new": {record.sha256 for record in records[:4]}}

    decision = evaluate_challenger(
        records,
        create_predictions(labels),
        create_predictions(incumbent_labels),
        GateConfig(),
        batches,
    )

    expected = read_golden_json("gate.json")
    assert_json_close(decision.to_dict(), expected["decision"])
    assert json.dumps(decision.serialize_accuracy_deltas()) == json.dumps(expected["numbers"])
