"""`plantlab export --format web`: the choice of the model and of its precision."""

import gzip
import json
import shutil

import pytest

from plantmodels.inference import onnx_export
from plantmodels.inference.onnx_predictor import OnnxPredictor
from plantmodels.inference.trained_model import TrainedModel
from tasks.registry.model_registry import ModelRegistry
from tasks.serving.web import export
from tests.support.inference import GOLDEN_DIRECTORY, SAVED_MODEL_DIRECTORY
from tests.support.web_export import FAKE_RUNTIME


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    """A workspace whose champion is the golden model, so that no graph needs tracing."""
    model = TrainedModel.load(SAVED_MODEL_DIRECTORY)
    workspace = workspace_factory.create_with_champion()

    def copy_golden_graph(model, output_path, dynamic_batch):
        shutil.copy(GOLDEN_DIRECTORY / "export" / "model.onnx", output_path)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ModelRegistry, "load_model", lambda *arguments: model)
        monkeypatch.setattr(onnx_export, "export_float32", copy_golden_graph)
        monkeypatch.setattr(export, "load_runtime", lambda tarball_path: FAKE_RUNTIME)
        yield workspace


def export_site(workspace, directory):
    """Export into `directory`, and return the log and the site's metadata."""
    result = workspace.run("export", directory, "--format", "web")
    return result.stderr, json.loads((directory / "model.json").read_text())


def test_default_export_has_the_champion_in_float32(workspace, tmp_path):
    result = workspace.run("export", "--format", "web")

    directory = workspace.root / "exports" / "web"
    metadata = json.loads((directory / "model.json").read_text())
    chunks = [(directory / path).read_bytes() for path in metadata["web"]["model_chunks"]]
    (tmp_path / "model.onnx").write_bytes(gzip.decompress(b"".join(chunks)))
    assert OnnxPredictor(tmp_path / "model.onnx").classes == metadata["classes"]
    assert "version 1 (champion) with float32" in result.stderr
    assert "A phone downloads 0." in result.stderr
    assert "distill" not in result.stderr


@pytest.mark.parametrize(("min_agreement", "kind"), [(0, "int8 weights"), (1.01, "float32")])
def test_large_model_is_quantized_only_if_it_agrees(
    workspace, tmp_path, monkeypatch, min_agreement, kind
):
    monkeypatch.setattr(export, "MAX_PHONE_DOWNLOAD_MB", 0)
    monkeypatch.setattr(export, "MIN_INT8_AGREEMENT", min_agreement)
    monkeypatch.setattr("tasks.registry.export.MAX_ACCURACY_DROP", 1)

    log, metadata = export_site(workspace, tmp_path)

    assert [file["kind"] for file in metadata["files"].values()] == [kind]
    assert "over 0 MB" in log
    assert "plantlab distill" in log


def test_edge_model_is_the_default_if_there_is_one(workspace, tmp_path):
    client = workspace.mlflow_client
    client.set_registered_model_alias(workspace.model_name, "edge", "1")
    try:
        log, _ = export_site(workspace, tmp_path)
    finally:
        client.delete_registered_model_alias(workspace.model_name, "edge")
    assert "version 1 (edge)" in log


def test_runtime_option_needs_the_web_format(workspace):
    result = workspace.run("export", "--runtime", "runtime.tgz", expect_failure=True)
    assert "--format web" in result.stderr
