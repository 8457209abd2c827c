"""Measure what each CPU kernel contributes: `python -m benchmarks.kernels`.

Times a whole training step, and a prediction where kernels serve it, with all kernels and with
all but one. Variants are shuffled and timed by CPU time on one thread. A kernel's gain is the
median, over rounds, of the time without it divided by the time with all kernels, minus 1.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from plantmodels.common.hardware import create_autocast, supports_cpu_kernels
from plantmodels.common.memory import retain_freed_memory
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.inference.fusion import fuse_conv_batch_norm
from plantmodels.kernels.cpu_patches import create_cpu_patches
from plantmodels.kernels.patching import MethodPatch, MethodPatcher
from plantmodels.kernels.selection import create_float32_fallbacks
from plantmodels.networks.registry import get_config_class
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer

CPU = torch.device("cpu")
CLASS_COUNT = 10
PREDICTION_BATCH_SIZE = 16
PRECISIONS = ("float32", "bf16")


class Workload(NamedTuple):
    """A network with random weights, and its training settings."""

    network_name: str
    model_settings: dict
    training_settings: dict


EA_HFA_SETTINGS = {"pretrained": False, "k": (256, 128, 64, 32), "local_scores": True}
WORKLOADS = {
    "ea-hfa-mobilenet": Workload(
        "ea-hfa",
        EA_HFA_SETTINGS | {"backbone": "mobilenetv3_large_100.ra_in1k", "width": 64},
        {"image_size": 160, "batch_size": 32, "zoom": 1},
    ),
    "ea-hfa-resnet50": Workload(
        "ea-hfa",
        EA_HFA_SETTINGS | {"backbone": "resnet50.tv_in1k", "width": 128},
        {"image_size": 224, "batch_size": 16, "zoom": 1},  # one micro-batch
    ),
    "pltransformer": Workload(
        "pltransformer",
        {"width": 36, "depths": (1, 1, 2, 1), "dilations": (1, 2, 3)},
        {"image_size": 128, "batch_size": 64, "zoom": 1, "optimizer": "muon"},
    ),
}
KERNEL_BY_FUNCTION = {
    "apply_batch_norm": "batch norm",
    "_forward_batch_norm": "batch norm",
    "_forward_residual_block": "batch norm",
    "_skip_activation": "batch norm",
    "_forward_linear": "linear as convolution",
    "compute_window_attention": "window attention",
}


def get_kernel_name(patch: MethodPatch) -> str:
    function = getattr(patch.replacement, "func", patch.replacement)  # unwrap a partial
    return KERNEL_BY_FUNCTION[function.__name__]


def create_variants(
    patches: list[MethodPatch], fallbacks: list[MethodPatch]
) -> dict[str, MethodPatcher]:
    """Return a patcher for all kernels, for all but each one, and for none."""
    variants = {"all": MethodPatcher(fallbacks + patches)}
    for kernel_name in sorted(set(map(get_kernel_name, patches))):
        remaining = [patch for patch in patches if get_kernel_name(patch) != kernel_name]
        variants[kernel_name] = MethodPatcher(fallbacks + remaining)
    variants["every kernel"] = MethodPatcher(fallbacks)
    return variants


def create_trainer(workload: Workload, precision: str) -> Trainer:
    network_name, model_settings, training_settings = workload
    config = TrainingConfig(precision=precision, **training_settings)
    shape = (config.batch_size, config.image_size, config.image_size, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images = ImageDataset(list(pixels), np.arange(config.batch_size) % CLASS_COUNT)
    data = TrainingData("noise", [str(index) for index in range(CLASS_COUNT)], images, images)
    model_config = get_config_class(network_name)(**model_settings)
    return Trainer(RunConfig(network_name, model_config, config), data, CPU)


def print_gains(
    title: str,
    operation: Callable[[MethodPatcher], object],
    variants: dict[str, MethodPatcher],
    rounds: int,
) -> None:
    """Time `operation` with each of `variants`, after one untimed round, and print table rows."""
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name, patcher in shuffler.sample(list(variants.items()), len(variants)):
            start_time = time.process_time()
            operation(patcher)
            seconds[name].append(time.process_time() - start_time)
    baseline = seconds.pop("all")[1:]
    for name, timings in seconds.items():
        gains = np.array(timings[1:]) / baseline - 1
        lower, median, upper = np.quantile(gains, [0.25, 0.5, 0.75])
        print(
            f"| {title} | {name} | {1000 * statistics.median(baseline):.0f} "
            f"| {1000 * statistics.median(timings[1:]):.0f} "
            f"| {median:.0%} ({lower:.0%} to {upper:.0%}) |",
            flush=True,
        )


def benchmark_training(title: str, trainer: Trainer, rounds: int) -> None:
    precision = trainer.training_config.precision
    indices = np.arange(trainer.training_config.batch_size)

    def run_step(patcher: MethodPatcher) -> None:
        trainer.kernel_patcher = patcher
        trainer.train_step(indices, 1.0)

    bf16 = precision == "bf16"
    fallbacks = create_float32_fallbacks(trainer.network) if bf16 else []
    variants = create_variants(list(create_cpu_patches(trainer.network.train(), bf16)), fallbacks)
    print_gains(f"{title} | training | {precision}", run_step, variants, rounds)


def benchmark_prediction(title: str, trainer: Trainer, rounds: int) -> None:
    precision = trainer.training_config.precision
    pixels = torch.from_numpy(np.stack(trainer.data.train.pixels[:PREDICTION_BATCH_SIZE]))
    preprocess = partial(trainer.model.preprocessing, pixels)
    network = copy.deepcopy(fuse_conv_batch_norm(trainer.network.eval(), preprocess()[:1]))
    if precision == "bf16":
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.bfloat16()

    def predict_batch(patcher: MethodPatcher) -> None:
        with torch.no_grad(), create_autocast(CPU, precision), patcher:
            network(preprocess())

    patches = list(create_cpu_patches(network, bf16=precision == "bf16"))
    variants = create_variants(patches, fallbacks=[])
    print_gains(f"{title} | prediction | {precision}", predict_batch, variants, 3 * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    precisions = list(options.precisions)
    if "bf16" in precisions and not supports_cpu_kernels(CPU, bf16=True):
        precisions.remove("bf16")
        print("bf16 is skipped: this CPU has no AVX-512 BF16.\n")
    print("| Network | Step | Precision | Kernel | With, ms | Without, ms | Gain (quartiles) |")
    print("|---|---|---|---|---|---|---|")
    for precision in precisions:
        for title in options.workloads:
            workload = WORKLOADS[title]
            trainer = create_trainer(workload, precision)
            benchmark_training(title, trainer, options.rounds)
            if workload.network_name == "pltransformer":  # no other network predicts with kernels
                benchmark_prediction(title, trainer, options.rounds)


if __name__ == "__main__":
    with retain_freed_memory():  # as in a training run
        main()
