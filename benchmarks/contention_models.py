"""The subprocesses of `benchmarks.contention` that need torch: `register NAME` and `train NAME`.

Both use the network `NAME` at the default preset's size. Its weights are random, which costs the
same time as trained ones.
"""

import sys
from pathlib import Path

import numpy as np

from plantmodels.data.image_dataset import ImageDataset
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings, load_workspace_name


def create_trainer(workspace: Workspace, network: str) -> Trainer:
    """Create a trainer for `network`, with one batch of random images in two classes."""
    config = load_settings(workspace.params_path, network=network).run_configs[network]
    if "pretrained" in config.to_flat_dict():
        config = config.apply_overrides(pretrained=False)
    image_count = config.training.batch_size
    decode_size = config.training.decode_spec.size
    shape = (image_count, decode_size, decode_size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images = ImageDataset(list(pixels), np.arange(image_count) % 2)
    return Trainer(config, TrainingData("", ["healthy", "diseased"], images, images))


def register_champion(network: str) -> None:
    """Make the current directory a workspace with a champion and its export, `model.onnx`."""
    from plantmodels.inference.onnx_export import export_float32
    from tasks.registry.model_registry import CHAMPION, open_registry
    from tasks.registry.packaging import register_model
    from tasks.tracking.tracker import ExperimentTracker

    workspace = Workspace.create(Path())
    model = create_trainer(workspace, network).model
    model_directory = workspace.get_state_directory("saved")
    model.save(model_directory)
    export_float32(model, workspace.root / "model.onnx")
    tracker = ExperimentTracker(workspace, load_workspace_name(workspace.params_path))
    run_id = tracker.client.create_run(tracker.experiment_id).info.run_id
    registry = open_registry(workspace)
    registry.set_alias(CHAMPION, register_model(registry, model_directory, run_id, {}))


def run_requested_steps(network: str) -> None:
    """Read step counts from standard input, and print `done` after each."""
    trainer = create_trainer(Workspace.find(), network)
    for line in sys.stdin:
        for _ in range(int(line)):
            trainer.train_step(np.arange(trainer.training_config.batch_size), 1.0)
        print("done", flush=True)


def main(command: str, network: str) -> None:
    commands = {"register": register_champion, "train": run_requested_steps}
    commands[command](network)


if __name__ == "__main__":
    main(*sys.argv[1:])
