import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plantmodels.common.errors import PlantlabError
from plantmodels.common.hardware import select_device, supports_cpu_kernels
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.kernels import selection
from plantmodels.training import schedule
from plantmodels.training.trainer import TrainingCallback
from tests.support.training import (
    CPU,
    InterruptAfterEpoch,
    MemoryLimitSimulator,
    create_trainer,
    flatten_gradients,
    flatten_weights,
    requires_gpu,
)

NETWORK_NAMES = ["ea-hfa", "pltransformer"]
MIN_LEARNED_ACCURACY = 0.65  # chance is 0.25


class ProgressRecorder(TrainingCallback):
    def __init__(self):
        self.step_progress = []

    def on_step(self, progress):
        self.step_progress.append(progress)


def train_weights(**overrides):
    return flatten_weights(create_trainer(**overrides).fit().network)


def write_first_checkpoint(path, **overrides):
    with pytest.raises(InterruptedError):
        create_trainer(**overrides).fit(InterruptAfterEpoch(), path)


def capture_global_state():
    """Return the process-wide state that could affect a later run or prediction."""
    return {
        "cpu_generator": torch.get_rng_state().tolist(),
        "gpu_generators": [state.tolist() for state in torch.cuda.get_rng_state_all()],
        "numpy_generator": np.random.get_state()[1].tolist(),
        "python_generator": random.getstate(),
        "thread_count": torch.get_num_threads(),
        "grad_enabled": torch.is_grad_enabled(),
        "autocast_enabled": [torch.is_autocast_enabled(name) for name in ("cpu", "cuda")],
        "default_device": torch.get_default_device(),
    }


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_network_learns_and_its_saved_model_predicts_the_same(tmp_path, network_name, device):
    overrides = {"epochs": 4, "passes": 2, "crop": 0.9, "normalize": "dataset"}
    trainer = create_trainer(network=network_name, device=torch.device(device), **overrides)
    pixels = trainer.data.val.pixels

    trainer.fit().save(tmp_path)

    assert trainer.history[-1]["val_accuracy"] > MIN_LEARNED_ACCURACY
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.json", "weights.safetensors"]
    actual = TrainedModel.load(tmp_path, device).predict_batch(pixels)
    expected = trainer.model.predict_batch(pixels)
    assert actual.labels == expected.labels
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
def test_network_learns_with_progressive_resizing_and_kernels(network_name):
    overrides = {"image_size": 96, "start_size": 0.5, "epochs": 4, "passes": 1.5}
    trainer = create_trainer(network=network_name, **overrides)

    trainer.fit()

    assert bool(trainer.kernel_patcher.patches) == supports_cpu_kernels(CPU, bf16=False)
    assert [metrics["image_size"] for metrics in trainer.history] == [64, 64, 64, 96]
    assert trainer.history[-1]["val_accuracy"] > MIN_LEARNED_ACCURACY


def test_fixed_size_network_ignores_progressive_resizing():
    trainer = create_trainer(
        network="test_vit", image_size=160, start_size=0.5, epochs=2, passes=0.1, batch_size=2
    )

    trainer.fit()

    assert [metrics["image_size"] for metrics in trainer.history] == [160, 160]


def test_seed_determines_the_weights():
    first = train_weights(seed=1, epochs=1)
    other_seed = train_weights(seed=2, epochs=1)
    torch.manual_seed(123)  # the caller's random state must not matter

    assert torch.equal(train_weights(seed=1, epochs=1), first)
    assert not torch.equal(other_seed, first)


def test_training_leaves_global_state_unchanged(monkeypatch):
    monkeypatch.setattr(selection, "MIN_BATCH_PIXEL_COUNT", 0)
    expected = capture_global_state()

    create_trainer(device=select_device(), epochs=1).fit()

    assert capture_global_state() == expected


def test_interrupted_training_leaves_global_state_unchanged(tmp_path):
    expected = capture_global_state()

    write_first_checkpoint(tmp_path / "checkpoint")

    assert capture_global_state() == expected


@pytest.mark.parametrize(
    ("network_name", "optimizer"), [("ea-hfa", "adamw"), ("pltransformer", "muon")]
)
@pytest.mark.parametrize(
    "resolution",
    [{}, {"image_size": 96, "start_size": 0.5, "passes": 0.2}],
    ids=["fixed size", "resizing and kernels"],
)
def test_resumed_run_equals_an_uninterrupted_run(tmp_path, network_name, optimizer, resolution):
    overrides = {"network": network_name, "optimizer": optimizer, **resolution}
    write_first_checkpoint(tmp_path / "checkpoint", **overrides)
    trainer = create_trainer(**overrides)
    recorder = ProgressRecorder()

    trainer.fit(recorder, tmp_path / "checkpoint")

    assert recorder.step_progress[0] > 1 / 3
    assert [metrics["epoch"] for metrics in trainer.history] == [1, 2, 3]
    assert torch.equal(flatten_weights(trainer.network), train_weights(**overrides))


def test_checkpoint_of_another_run_is_rejected(tmp_path):
    write_first_checkpoint(tmp_path / "checkpoint", lr=0.002)

    with pytest.raises(PlantlabError, match=r"\(lr=0.002 instead of 0.1\)"):
        create_trainer(lr=0.1).fit(checkpoint_path=tmp_path / "checkpoint")


def test_frozen_parameters_are_not_updated_and_the_run_resumes(tmp_path):
    overrides = {"pretrained": True, "frozen": 0.5, "epochs": 2, "passes": 0.1}
    trainer = create_trainer(network="resnet18.a1_in1k", **overrides)
    resumed = create_trainer(network="resnet18.a1_in1k", **overrides)
    initial_parameters = [parameter.clone() for parameter in trainer.network.parameters()]

    trainer.fit(checkpoint_path=tmp_path / "checkpoint")
    resumed.fit(checkpoint_path=tmp_path / "checkpoint")

    is_unchanged = list(map(torch.equal, initial_parameters, trainer.network.parameters()))
    assert is_unchanged == [True] * 30 + [False] * 32
    assert resumed.history[-1]["val_loss"] == pytest.approx(trainer.history[-1]["val_loss"])


@pytest.mark.parametrize(("time_limit", "expected_fraction"), [(100, 1.0), (9.5, 10 / 28)])
def test_time_limit_compresses_the_schedule(monkeypatch, time_limit, expected_fraction):
    clock_readings = iter(range(1000))  # the schedule reads the clock once per step
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=clock_readings.__next__))
    trainer = create_trainer(network="test_resnet", epochs=7, passes=0.05, batch_size=2)  # 28 steps

    trainer.fit(time_limit_seconds=time_limit)

    config = trainer.training_config
    assert trainer.history[-1]["share_of_plan"] == pytest.approx(expected_fraction)
    assert trainer.history[-1]["lr"] == pytest.approx(config.lr * config.final_lr_scale)


def test_divergence_is_an_error():
    with pytest.raises(PlantlabError, match=r"Non-finite loss in epoch 1.*1e\+30"):
        create_trainer(lr=1e30).fit()


def test_gradient_accumulation_equals_the_full_batch():
    # ConvNeXt has no batch norm, and 16 images do not divide evenly into micro-batches of 6.
    full = create_trainer(network="test_convnext", micro_batch=16, precision="float32")
    accumulated = create_trainer(network="test_convnext", micro_batch=6, precision="float32")

    full.train_step(np.arange(16), 0.5)
    accumulated.train_step(np.arange(16), 0.5)

    expected = flatten_gradients(full.network)
    actual = flatten_gradients(accumulated.network)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient():
    unlimited = create_trainer(network="test_convnext", precision="float32")
    limited = create_trainer(network="test_convnext", precision="float32")
    MemoryLimitSimulator(limited.network, max_batch_size=5)

    unlimited.train_step(np.arange(16), 0.5)
    limited.train_step(np.arange(16), 0.5)

    assert limited.micro_batch_size == 4
    expected = flatten_gradients(unlimited.network)
    torch.testing.assert_close(flatten_gradients(limited.network), expected, atol=1e-5, rtol=1e-3)


def test_validation_recovers_from_out_of_memory():
    trainer = create_trainer(network="test_convnext", precision="float32")
    expected = trainer.validate()
    MemoryLimitSimulator(trainer.network, max_batch_size=5)

    assert trainer.validate() == pytest.approx(expected, rel=1e-4)


def test_out_of_memory_at_the_smallest_micro_batch_is_an_error():
    trainer = create_trainer(network="test_convnext")
    MemoryLimitSimulator(trainer.network, max_batch_size=1)

    with pytest.raises(PlantlabError, match="out of memory even at batch size 2"):
        trainer.train_step(np.arange(16), 0.5)


@requires_gpu
def test_real_out_of_memory_lowers_the_micro_batch():
    overrides = {"backbone": "resnet10t", "image_size": 224, "batch_size": 256, "micro_batch": 256}
    trainer = create_trainer(network="ea-hfa", device=torch.device("cuda"), **overrides)
    torch.cuda.empty_cache()
    _, total_bytes = torch.cuda.mem_get_info()

    torch.cuda.set_per_process_memory_fraction(2**30 / total_bytes)
    try:
        losses = trainer.train_step(np.arange(256) % len(trainer.data.train), 0.5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert losses["loss"].isfinite()
    assert trainer.micro_batch_size < 256
