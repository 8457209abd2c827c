"""Measure a network's throughput on this machine, so that a time budget can be planned."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from plantmodels.config import TrainingConfig
from plantmodels.inference.torch_predictor import TorchPredictor
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from plantmodels.training.random_state import preserve_random_state
from plantmodels.training.trainer import Trainer

SECONDS_PER_MEASUREMENT = 0.5
RESIZING_SAMPLE_POINTS = (1 / 6, 1 / 2, 5 / 6)  # the progress at the middle of each third of a run


@dataclass(frozen=True)
class Throughput:
    """Images per second, averaged over a run. A flow's state stores the fields by these names."""

    training: float
    validation: float
    scoring: float  # prediction by the saved model
    warm_up: float = 0.0  # seconds to fit a probe and, on a GPU, to load kernels and capture graphs

    def divide_rates(self, divisor: float) -> "Throughput":
        """Return a copy with each rate divided by `divisor`."""
        return replace(
            self,
            training=self.training / divisor,
            validation=self.validation / divisor,
            scoring=self.scoring / divisor,
        )

    def estimate_run_seconds(
        self, config: TrainingConfig, train_image_count: int, val_image_count: int
    ) -> float:
        """Return the expected duration of a run with `config`, including its validation."""
        images_per_epoch = config.count_steps_per_epoch(train_image_count) * config.batch_size
        epoch_seconds = images_per_epoch / self.training + val_image_count / self.validation
        return self.warm_up + config.epochs * epoch_seconds


def measure_throughput(trainer: Trainer) -> Throughput:
    """Time one micro-batch of `trainer`. This updates its weights, so discard it afterward."""
    config = trainer.training_config
    image_count = min(config.batch_size, trainer.micro_batch_size)
    indices = np.arange(image_count) % len(trainer.data.train)
    pixels = [trainer.data.train.pixels[index] for index in indices.tolist()]
    predictor = TorchPredictor(trainer.model)

    def run_training(progress: float) -> None:
        trainer.train_step(indices, progress)["loss"].item()  # `item` waits for the device

    def run_validation(progress: float) -> None:
        trainer.predict_member_logits(np.arange(image_count) % len(trainer.data.val), progress)

    def run_scoring(_progress: float) -> None:
        predictor.predict_batch(pixels)

    def measure_rate(operation: Callable[[float], None], sample_points: Sequence[float]) -> float:
        min_seconds = SECONDS_PER_MEASUREMENT / len(sample_points)
        warmup_count = trainer.step_runner.warmup_step_count
        durations = [
            _measure_seconds_per_call(partial(operation, progress), warmup_count, min_seconds)
            for progress in sample_points
        ]
        return image_count / statistics.mean(durations)

    sample_points = RESIZING_SAMPLE_POINTS if config.start_size < 1 else (1,)
    has_probe = isinstance(trainer.network, TransformerEAHFA)
    probe_seconds = timeit.timeit(trainer.fit_probe, number=1) if has_probe else 0.0
    # The later runs of a process reuse the preloaded data and the compiled blocks.
    trainer.preload_data()
    if config.compile:
        with preserve_random_state(trainer.device):
            for progress in sample_points:
                run_training(progress)
    start_time = time.monotonic()
    with preserve_random_state(trainer.device):
        rates = (
            measure_rate(run_training, sample_points),
            measure_rate(run_validation, sample_points),
            measure_rate(run_scoring, (1,)),
        )
    warmup_seconds = time.monotonic() - start_time - len(rates) * SECONDS_PER_MEASUREMENT
    # CPU kernels are compiled once per machine, so later runs do not pay for their warm-up.
    if trainer.device.type != "cuda":
        warmup_seconds = 0.0
    return Throughput(*rates, warm_up=probe_seconds + warmup_seconds)


def _measure_seconds_per_call(
    operation: Callable[[], None], warmup_count: int, min_seconds: float
) -> float:
    for _ in range(warmup_count):
        operation()
    start_time = time.monotonic()
    call_count = 0
    while True:
        operation()
        call_count += 1
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds >= min_seconds:
            return elapsed_seconds / call_count
