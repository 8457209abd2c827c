"""Resume a checkpoint that commit 7e87027 wrote after the first of two epochs.

`expected.json` holds the history of that commit's uninterrupted run, and `ea-hfa-shapes.json` the
shapes of its EA-HFA state dict.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from plantmodels import create_model
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.networks.pltransformer.config import PLTransformerConfig
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer
from tests.support.training import CPU, InterruptAfterEpoch

GOLDEN_DIRECTORY = Path(__file__).parent / "checkpoint-format-1"
GOLDEN_CHECKPOINT = GOLDEN_DIRECTORY / "checkpoint.safetensors"
TIMING_KEYS = ("photos_per_second", "val_seconds")


def create_golden_trainer():
    pixels = (np.arange(8 * 32 * 32 * 3) ** 2 % 251).astype(np.uint8).reshape(8, 32, 32, 3)
    images = ImageDataset(list(pixels), np.arange(8) % 2)
    model_config = PLTransformerConfig(width=3, depths=(1, 1, 1, 1), mlp_ratio=1.0)
    training_config = TrainingConfig(
        epochs=2, batch_size=4, image_size=32, optimizer="muon", precision="float32"
    )
    config = RunConfig("pltransformer", model_config, training_config)
    return Trainer(config, TrainingData("golden", ["a", "b"], images, images), CPU)


def read_checkpoint_layout(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        keys = file.keys()
        shapes = {key: file.get_slice(key).get_shape() for key in keys}
    history_keys = list(json.loads(metadata.pop("history"))[0])
    return metadata, history_keys, shapes


def test_released_checkpoint_resumes_to_the_released_result(tmp_path):
    checkpoint_path = Path(shutil.copy(GOLDEN_CHECKPOINT, tmp_path))
    expected_history = json.loads((GOLDEN_DIRECTORY / "expected.json").read_text())
    trainer = create_golden_trainer()

    trainer.fit(checkpoint_path=checkpoint_path)

    assert trainer.history[0] == expected_history[0]  # even its timings, since it is not rerun
    for key, expected in expected_history[1].items():
        if key not in TIMING_KEYS:
            assert trainer.history[1][key] == pytest.approx(expected, rel=1e-4), key


def test_new_checkpoint_has_the_released_keys(tmp_path):
    with pytest.raises(InterruptedError):
        create_golden_trainer().fit(InterruptAfterEpoch(), tmp_path / "checkpoint")

    actual = read_checkpoint_layout(tmp_path / "checkpoint")

    assert actual == read_checkpoint_layout(GOLDEN_CHECKPOINT)


def test_ea_hfa_has_the_released_state_dict_keys():
    network = create_model("ea-hfa", 2, False, 64, backbone="test_resnet", width=8)

    actual = [[name, list(tensor.shape)] for name, tensor in network.state_dict().items()]

    assert actual == json.loads((GOLDEN_DIRECTORY / "ea-hfa-shapes.json").read_text())
