"""Single-image latency from file to prediction, with the model loaded: eager float32 or ONNX."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, print_comparison, run_command
from benchmarks.images import list_images
from benchmarks.trained_models import PAPER_MODEL_OPTIONS, get_fastest_export, get_trained_workspace

IMAGE_COUNT = 30
TARGET_SPEEDUP = 4

PredictFunction = Callable[[Path], object]


def load_plain_predictor(workspace: Path) -> PredictFunction:
    """Return a function that classifies an image file with Pillow and eager PyTorch."""
    import torch
    from PIL import Image

    from benchmarks.plain.predict import load_model

    torch.set_grad_enabled(False)
    network, transform, _ = load_model(workspace / "saved")
    return lambda path: network(transform(Image.open(path).convert("RGB"))[None]).softmax(dim=1)


def load_onnx_predictor(workspace: Path) -> PredictFunction:
    """Return a function that classifies an image file with plantlab's decoder and export."""
    import tasks  # noqa: F401, I001 (disables telemetry before onnxruntime is imported)
    import onnxruntime

    from plantmodels.config import DecodeSpec
    from plantmodels.data.decoding.decoder import decode_square

    session = onnxruntime.InferenceSession(get_fastest_export(workspace))
    decode_spec = DecodeSpec(session.get_inputs()[0].shape[1])

    def predict_file(path: Path) -> object:
        pixels = decode_square(path.read_bytes(), decode_spec)
        return session.run(None, {"pixels": pixels[None]})

    return predict_file


IMPLEMENTATIONS = {"plain": load_plain_predictor, "plantlab": load_onnx_predictor}


def measure_latency(implementation: str, workspace: str, image_directory: str) -> float:
    """Return the median milliseconds per image of `implementation`, in this process."""
    predict_file = IMPLEMENTATIONS[implementation](Path(workspace))
    latencies = []
    for path in list_images(Path(image_directory))[:IMAGE_COUNT]:
        start_time = time.perf_counter()
        predict_file(path)
        latencies.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(latencies)


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Print both latencies for each paper's network, and the accuracy that its export loses."""

    def measure_in_subprocess(implementation: str, workspace: Path) -> float:
        arguments = (implementation, workspace, harness.image_directory)
        return float(run_command(harness.work_directory, __name__, *arguments).stdout)

    for model_name in PAPER_MODEL_OPTIONS:
        workspace = get_trained_workspace(harness, model_name)
        baseline_ms, plantlab_ms = harness.measure_interleaved(
            partial(measure_in_subprocess, "plain", workspace),
            partial(measure_in_subprocess, "plantlab", workspace),
        )
        export_metadata = json.loads((workspace / "onnx" / "model.json").read_text())
        check = export_metadata["files"][get_fastest_export(workspace).name]
        note = (
            f"With {check['kind']}: {check['accuracy']:.1%} on {check['photos']} images, "
            f"{100 * check['loss']:.2f} points lost."
        )
        title = f"One image, {model_name}"
        print_comparison(title, baseline_ms, plantlab_ms, "ms", TARGET_SPEEDUP, note)


if __name__ == "__main__":
    print(measure_latency(*sys.argv[1:]))
