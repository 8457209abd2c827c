"""Train, register and export the models that the inference benchmarks use."""

from functools import partial
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, format_set_options, run_command
from benchmarks.images import copy_images, list_images

# The baseline takes the central square.
SHORT_RUN_OPTIONS = format_set_options(
    "train.epochs=2", "train.start_size=0.3", "train.framing=center"
)
# The options of `plantlab train`, by model name
PAPER_MODEL_OPTIONS = {
    "ea-hfa": ["--preset=large", "--set=networks.ea-hfa.width=512", *SHORT_RUN_OPTIONS],
    "pltransformer": ["--preset=large", "--model=pltransformer", *SHORT_RUN_OPTIONS],
}
MODEL_OPTIONS = PAPER_MODEL_OPTIONS | {"default": format_set_options("train.epochs=2")}


def get_trained_workspace(harness: BenchmarkHarness, model_name: str) -> Path:
    """Return a cached workspace whose champion is `model_name`, trained on every third image.

    The saved model is in its `saved` directory, and the export in `onnx`.
    """
    image_paths = list_images(harness.image_directory)[::3]
    image_directory = harness.get_cached_directory("third", partial(copy_images, image_paths))

    def train_model(workspace: Path) -> None:
        from tasks.common.workspace import Workspace
        from tasks.registry.model_registry import open_registry

        options = MODEL_OPTIONS[model_name]
        run_command(workspace, "plantlab", "init")
        run_command(workspace, "plantlab", "train", f"--data={image_directory}", *options)
        run_command(workspace, "plantlab", "export", "onnx")
        open_registry(Workspace(workspace)).download_model("1", workspace / "saved")

    return harness.get_cached_directory(f"model-{model_name}", train_model)


def get_fastest_export(workspace: Path) -> Path:
    """Return the int8 ONNX file if it passed the export's accuracy check, else the float32 one."""
    int8_path = workspace / "onnx" / "model-int8.onnx"
    return int8_path if int8_path.exists() else int8_path.with_name("model.onnx")
