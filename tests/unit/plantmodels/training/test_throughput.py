import pytest

from plantmodels.common.hardware import select_device
from plantmodels.config import TrainingConfig
from plantmodels.training import throughput
from plantmodels.training.throughput import Throughput, measure_throughput
from tests.support.training import create_trainer


def test_only_a_gpu_run_is_planned_with_a_warm_up(monkeypatch):
    monkeypatch.setattr(throughput, "SECONDS_PER_MEASUREMENT", 0.01)
    device = select_device()

    result = measure_throughput(create_trainer(device=device, start_size=0.5))

    assert min(result.training, result.validation, result.scoring) > 0
    assert (result.warm_up > 0) == (device.type == "cuda")


def test_run_estimate_adds_warm_up_training_and_validation():
    rates = Throughput(training=100, validation=50, scoring=1, warm_up=7)

    seconds = rates.estimate_run_seconds(TrainingConfig(epochs=3, batch_size=10), 200, 50)

    assert seconds == pytest.approx(7 + 3 * (2 + 1))
