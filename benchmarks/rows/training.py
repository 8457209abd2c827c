"""Training throughput at the papers' sizes, with data loading. It needs no orchestration stack."""

import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import ImageFolder

from benchmarks.harness import BenchmarkHarness, print_comparison
from benchmarks.plain.loop import DEVICE, PlainTrainer
from benchmarks.timed_processes import measure_groups, run_when_started, start_timed_process
from plantmodels.common.hardware import get_default_micro_batch_size
from plantmodels.common.memory import MALLOC_TUNING_VARIABLES
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.image_dataset import ImageDataset, generate_shuffled_batches
from plantmodels.networks.registry import get_config_class
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer

TARGET_SPEEDUPS = {"ea-hfa": 2, "pltransformer": 3}
BATCH_SIZE = get_default_micro_batch_size(DEVICE, 224)
# On a GPU, the warm-up also consumes the batches that the plain loader's workers have prefetched.
WARM_UP_STEP_COUNT = 40 if DEVICE.type == "cuda" else 2
TIMED_STEP_COUNT = 80 if DEVICE.type == "cuda" else 4
MAX_DECODED_IMAGES = 2000
VARIANTS = ["plain", "plantlab"]
if DEVICE.type == "cuda":
    VARIANTS = ["plain", "plain, compiled", "plantlab", "plantlab, compiled with fast paths"]


def create_plain_steps(config: RunConfig, image_directory: Path) -> Iterator[Tensor]:
    """Return an iterator that runs one step of the plain loop per item, and yields its loss."""
    trainer = PlainTrainer(config, image_directory)
    if config.training.compile:
        trainer.network.compute_losses = torch.compile(trainer.network.compute_losses)
    return (loss for _ in count() for loss in trainer.train_epoch())


def create_plantlab_steps(config: RunConfig, image_directory: Path) -> Iterator[Tensor]:
    """Return an iterator that runs one step of plantlab's loop per item, and yields its loss.

    The images are decoded beforehand, as the pixel cache does once for all runs on a dataset.
    """
    dataset = ImageFolder(image_directory)
    image_count = min(MAX_DECODED_IMAGES, BATCH_SIZE * (WARM_UP_STEP_COUNT + TIMED_STEP_COUNT))
    indices = np.random.default_rng(0).choice(len(dataset), image_count)
    samples = [dataset.samples[index] for index in indices]
    pixels = [np.asarray(dataset.loader(path).resize((256, 256))) for path, _ in samples]
    images = ImageDataset(pixels, np.array([label for _, label in samples]))
    trainer = Trainer(config, TrainingData("", dataset.classes, images, images))
    trainer.preload_data()
    batches = generate_shuffled_batches(image_count, BATCH_SIZE, 0, 0)
    return (trainer.train_step(batch, 0.5)["loss"] for batch in batches)


IMPLEMENTATIONS = {"plain": create_plain_steps, "plantlab": create_plantlab_steps}


def time_steps(losses: Iterator[Tensor], step_count: int) -> float:
    """Return the seconds that the next `step_count` steps take."""
    start_time = time.perf_counter()
    last_loss = list(islice(losses, step_count))[-1]
    last_loss.item()  # synchronizes with the device
    return time.perf_counter() - start_time


def measure_time_per_image(variant: str, network: str, image_directory: str) -> None:
    """Send the training milliseconds per image of `variant`, in this process."""
    implementation, _, suffix = variant.partition(", ")
    training_config = TrainingConfig(
        batch_size=BATCH_SIZE,
        lr=1e-4,
        crop=0.875,
        zoom=1,
        flips="horizontal",
        jitter=0,
        compile=bool(suffix),
        gpu_fast_paths=bool(suffix),
    )
    config = RunConfig(network, get_config_class(network)(), training_config)
    if "pretrained" in config.to_flat_dict():
        config = config.apply_overrides(pretrained=False)
    losses = IMPLEMENTATIONS[implementation](config, Path(image_directory))
    time_steps(losses, 1)  # compiles, while the other variants do
    torch.cuda.empty_cache()

    def time_image() -> float:
        time_steps(losses, WARM_UP_STEP_COUNT)
        return 1000 * time_steps(losses, TIMED_STEP_COUNT) / (TIMED_STEP_COUNT * BATCH_SIZE)

    run_when_started(time_image)


def measure_variants(harness: BenchmarkHarness, network: str) -> list[float]:
    """Return the milliseconds per image of each of `VARIANTS`, which has a process of its own."""
    with ExitStack() as stack:
        groups = []
        for variant in VARIANTS:
            variables = MALLOC_TUNING_VARIABLES if variant.startswith("plantlab") else {}
            arguments = (variant, network, harness.image_directory)
            process = start_timed_process(harness.work_directory, __name__, *arguments, **variables)
            groups.append([stack.enter_context(process)])
        return measure_groups(groups)


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Print the training throughput of each variant for each paper's network."""
    for network, target_speedup in TARGET_SPEEDUPS.items():
        rounds = [measure_variants(harness, network) for _ in range(harness.round_count)]
        costs = dict(zip(VARIANTS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        rates = "; ".join(f"{variant}: {1000 / cost:.1f}" for variant, cost in costs.items())
        note = f"Images per second at batch size {BATCH_SIZE}: {rates}."
        title = f"Training {network}"
        print_comparison(
            title, costs["plain"], costs["plantlab"], "ms per image", target_speedup, note
        )
        if DEVICE.type == "cuda":
            print_comparison(
                f"{title}, both compiled", costs[VARIANTS[1]], costs[VARIANTS[3]], "ms per image", 1
            )


if __name__ == "__main__":
    measure_time_per_image(*sys.argv[1:])
