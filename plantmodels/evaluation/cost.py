"""The compute, latency and memory cost of inference on one image, in eager float32."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from plantmodels.common.hardware import get_device_name
from plantmodels.inference.trained_model import TrainedModel

# On a GPU, these are the counts of EA-HFA's Table 7. On a CPU, those would delay each report.
WARMUP_PASS_COUNTS = {"cuda": 50, "cpu": 0}
TIMED_PASS_COUNTS = {"cuda": 300, "cpu": 11}


@dataclass(frozen=True)
class InferenceCost:
    """The cost of one forward pass with a batch size of 1."""

    parameter_count: int
    mac_count: int  # multiply-accumulate operations
    latency_seconds: float  # the median
    weight_bytes: int
    peak_bytes: int  # weights and activations
    device_name: str


def measure_cost(model: TrainedModel, *_: object) -> InferenceCost:
    """Measure `model` on a random image. This is an `Evaluator` that ignores the dataset."""
    network = model.network.eval()
    size = model.preprocessing.crop_size
    image = torch.rand(1, size, size, 3, device=model.device).permute(0, 3, 1, 2)
    # FlopCounterMode has no formula for the CPU's fused attention kernel.
    with FlopCounterMode(display=False) as flop_counter, sdpa_kernel(SDPBackend.MATH):
        network(image)
    with torch.no_grad():
        latency_seconds = measure_latency(lambda: network(image).cpu(), model.device.type)
        if model.device.type == "cuda":
            activation_bytes = _measure_peak_gpu_bytes(network, image)
        else:
            activation_bytes = _measure_peak_cpu_bytes(network, image)
    weight_bytes = sum(tensor.nbytes for tensor in network.state_dict().values())
    return InferenceCost(
        parameter_count=sum(parameter.numel() for parameter in network.parameters()),
        mac_count=flop_counter.get_total_flops() // 2,
        latency_seconds=latency_seconds,
        weight_bytes=weight_bytes,
        peak_bytes=weight_bytes + activation_bytes,
        device_name=get_device_name(model.device),
    )


def measure_latency(run_pass: Callable[[], object], device_type: str) -> float:
    """Return the median seconds of `run_pass`, which must wait for its device, after a warm-up."""
    warmup_count = WARMUP_PASS_COUNTS[device_type]
    pass_count = warmup_count + TIMED_PASS_COUNTS[device_type]
    durations = timeit.repeat(run_pass, number=1, repeat=pass_count)
    return statistics.median(durations[warmup_count:])


def _measure_peak_gpu_bytes(network: nn.Module, image: Tensor) -> int:
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    network(image)
    return torch.cuda.max_memory_allocated() - initial_bytes


def _measure_peak_cpu_bytes(network: nn.Module, image: Tensor) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        network(image)
    events = sorted(profiler.events(), key=lambda event: event.time_range.end)
    return max(accumulate(event.self_cpu_memory_usage for event in events))
