"""`plantlab export` of a PLTransformer champion, and the quantization of both built-in networks.

EA-HFA is the default's ensemble, which contains the CNN, and it has a reject detector.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image, ImageOps

from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.calibration import fit_calibration
from plantmodels.inference import onnx_export
from plantmodels.inference.onnx_predictor import OnnxPredictor
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import open_registry
from tests.support.inference import (
    GOLDEN_DIRECTORY,
    NETWORK_NAMES,
    SyntheticPixelCache,
    create_manifest,
    generate_held_out_leaves,
    generate_noise_images,
)
from tests.support.training import create_trainer


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    return workspace_factory.create_with_champion()


@pytest.fixture(scope="module")
def confident_row(workspace, sample_directory):
    """The row of `plantlab predict` with the highest confidence among those with status `ok`."""
    rows = workspace.read_table("predict", sample_directory / "synthetic_yellow_patches")
    ok_rows = [row for row in rows if row["status"] == "ok"]
    return max(ok_rows, key=lambda row: float(row["confidence"]))


@pytest.fixture(scope="module")
def export_directory(workspace):
    workspace.run("export")
    return workspace.root / "exports" / "version-1"


def train_ensemble():
    settings = {"transformer": "test_vit", "tuned_blocks": 1, "epochs": 1, "passes": 3}
    model = create_trainer(network="ea-hfa", **settings).fit()
    manifest = create_manifest({("lab", "train"): 80, ("lab", "val"): 20, ("lab", "reject"): 4})
    return fit_calibration(model, SyntheticPixelCache(), Manifest.from_records(manifest.records))


@pytest.fixture(scope="module", params=NETWORK_NAMES)
def model(request, workspace):
    if request.param == "ea-hfa":
        return train_ensemble()
    with workspace.activate():
        return open_registry(Workspace.find()).load_model("1", "cpu")


@pytest.fixture(scope="module")
def float32_path(model, export_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "float32.onnx"
    if model.network_name == "ea-hfa":
        onnx_export.export_float32(model, path)
    else:
        shutil.copy(export_directory / "model.onnx", path)  # an export takes many seconds
    return path


@pytest.fixture(scope="module")
def leaves(model):
    return generate_held_out_leaves(model.decode_spec.size)


@pytest.fixture(scope="module")
def static_int8_path(float32_path, leaves):
    path = float32_path.with_name("static-int8.onnx")
    onnx_export.quantize_weights_and_activations(float32_path, path, leaves)
    return path


@pytest.fixture(scope="module")
def weight_only_int8_path(float32_path):
    path = float32_path.with_name("weight-only-int8.onnx")
    onnx_export.quantize_weights(float32_path, path)
    return path


def list_calibration_weights(path):
    """Return the names of the rank-3 float weights that a MatMul reads."""
    graph = onnx.load(path).graph
    names = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 3}
    return sorted(names & {node.input[1] for node in graph.node if node.op_type == "MatMul"})


def test_float32_export_matches_pytorch(model, float32_path, leaves):
    images = leaves + generate_noise_images(model.decode_spec.size)
    expected = model.predict_batch(images)

    actual = OnnxPredictor(float32_path).predict_batch(images)

    max_errors = np.abs(actual.probabilities - expected.probabilities).max(axis=1)
    assert np.mean(max_errors < 1e-3) > 0.9
    np.testing.assert_allclose(actual.ood_scores, expected.ood_scores, rtol=1e-2)


def test_export_contains_no_local_paths(float32_path):
    assert str(Path(onnx_export.__file__).parent).encode() not in float32_path.read_bytes()


def test_quantized_models_keep_most_labels(model, leaves, static_int8_path, weight_only_int8_path):
    expected_labels = np.array(model.predict_batch(leaves).labels)
    for path in (static_int8_path, weight_only_int8_path):
        assert np.mean(OnnxPredictor(path).predict_batch(leaves).labels == expected_labels) > 0.85


def test_int8_products_cannot_saturate_int16(static_int8_path, tmp_path):
    optimized_path = tmp_path / "optimized.onnx"
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized_path)
    onnxruntime.InferenceSession(static_int8_path, options, ["CPUExecutionProvider"])

    for path in (static_int8_path, optimized_path):
        graph = onnx.load(path).graph
        tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        weights = [values.astype(int) for values in tensors.values() if values.dtype == np.int8]
        assert 0 < 2 * 255 * max(np.abs(values).max() for values in weights) <= 2**15 - 1
        # A tensor that is quantized at run time is unbounded, so it must not be signed.
        quantizers = [node for node in graph.node if node.op_type == "QuantizeLinear"]
        assert {tensors[node.input[2]].dtype.name for node in quantizers} == {"uint8"}


def test_calibration_is_not_quantized(float32_path, static_int8_path):
    expected = list_calibration_weights(float32_path)
    assert expected
    assert list_calibration_weights(static_int8_path) == expected


@pytest.mark.parametrize("model", ["ea-hfa"], indirect=True)
def test_detector_is_not_quantized(model, weight_only_int8_path):
    initializers = onnx.load(weight_only_int8_path).graph.initializer
    float_shapes = {
        tuple(tensor.dims) for tensor in initializers if tensor.data_type == onnx.TensorProto.FLOAT
    }
    detector = model.calibration.detector
    tensors = [detector.prototypes, detector.reject_weights]
    assert {tuple(tensor.shape) for tensor in tensors} <= float_shapes


def test_weight_quantization_reduces_file_size(float32_path, weight_only_int8_path):
    assert weight_only_int8_path.stat().st_size < 0.7 * float32_path.stat().st_size


def test_export_metadata_lists_every_file_with_its_parity(export_directory):
    metadata = json.loads((export_directory / "model.json").read_text())
    expected = json.loads((GOLDEN_DIRECTORY / "export" / "model.json").read_text())
    assert set(metadata) == {*expected, "healthy_classes", "additional_labels", "severity_grades"}
    assert set(metadata["files"]) == {path.name for path in export_directory.glob("*.onnx")}
    for file_metadata in metadata["files"].values():
        assert list(file_metadata) == list(expected["files"]["model.onnx"])
        assert file_metadata["loss"] <= 0.005


def test_export_matches_predict_with_only_onnxruntime(export_directory, confident_row):
    metadata = json.loads((export_directory / "model.json").read_text())
    size = metadata["preprocessing"]["side"]
    with Image.open(confident_row["path"]) as image:
        pixels = np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))
    session = onnxruntime.InferenceSession(export_directory / "model.onnx")

    (probabilities,), (ood_score,) = session.run(
        ["probabilities", "novelty"], {"pixels": pixels[None]}
    )

    assert metadata["classes"][probabilities.argmax()] == confident_row["label"]
    assert probabilities.max() == pytest.approx(float(confident_row["confidence"]), abs=1e-3)
    assert ood_score <= 1


def test_predict_accepts_exported_file(workspace, export_directory, confident_row):
    onnx_path = export_directory / "model.onnx"
    (row,) = workspace.read_table("predict", confident_row["path"], "--onnx", onnx_path)
    assert row["label"] == confident_row["label"]
    assert row["status"] == "ok"


def test_predict_rejects_file_that_is_not_an_export(workspace, confident_row):
    path = GOLDEN_DIRECTORY / "export" / "model.json"
    result = workspace.run("predict", confident_row["path"], "--onnx", path, expect_failure=True)
    assert str(path) in result.stderr


def test_export_rejects_nonempty_directory(workspace, tmp_path):
    (tmp_path / "notes.txt").touch()
    result = workspace.run("export", tmp_path, expect_failure=True)
    assert str(tmp_path) in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
