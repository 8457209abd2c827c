"""Estimate how long runs and stages take, from a benchmark on this hardware."""

import heapq
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from plantmodels.config import TrainingConfig
from plantmodels.evaluation.calibration import MAX_TRAIN_IMAGES_PER_DOMAIN
from plantmodels.training.throughput import Throughput
from tasks.runs.result import EpochMetrics, RunResult

# Fixed costs, as multiples of a worker's start-up time, which scales with the machine's speed.
FINALIZATION_STARTUP_MULTIPLE = 6  # packaging, the load check, the report and the shutdown
ONNX_STARTUP_MULTIPLE = 4  # exporting the winner
RUN_STARTUP_MULTIPLE = 0.3  # building, saving and logging one run's network
HEAD_STARTUP_MULTIPLE = 0.1  # the same for a head-only trial, which reuses the transformer
EVALUATION_MARGIN = 1.25


@dataclass(frozen=True)
class BenchmarkResult:
    """What a worker measured in a few training steps of one network."""

    throughput: Throughput
    startup_seconds: float  # for a worker process to start and import its libraries
    peak_memory_bytes: int
    gpu_memory_fraction: float  # of one GPU's usable memory; 0 on a CPU
    head_throughput: Throughput | None = None  # if the network's trials are head-only

    def to_dict(self) -> dict[str, Any]:
        """Serialize the result for the flow's state."""
        return {
            "training": self.throughput.training,
            "validation": self.throughput.validation,
            "scoring": self.throughput.scoring,
            "warm_up": self.throughput.warm_up,
            "startup_seconds": self.startup_seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            "gpu_memory_fraction": self.gpu_memory_fraction,
            "head": asdict(self.head_throughput) if self.head_throughput else None,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "BenchmarkResult":
        """Deserialize the output of `to_dict`."""
        return cls(
            Throughput(data["training"], data["validation"], data["scoring"], data["warm_up"]),
            data["startup_seconds"],
            data["peak_memory_bytes"],
            data["gpu_memory_fraction"],
            Throughput(**data["head"]) if data.get("head") else None,
        )

    def share_device(self, run_count: float) -> "BenchmarkResult":
        """Return the result to expect when `run_count` runs take turns on the device."""
        return replace(
            self,
            throughput=self.throughput.divide_rates(run_count),
            head_throughput=self.head_throughput and self.head_throughput.divide_rates(run_count),
        )


@dataclass(frozen=True)
class RuntimeEstimator:
    """Estimates durations in seconds, for one dataset version and one resource allocation."""

    benchmarks: dict[str, BenchmarkResult]  # by network, or by variant in a study
    image_counts: dict[str, int]  # by split
    concurrent_runs: int
    calibration_image_count: int = 0
    exports_onnx: bool = False

    @property
    def startup_seconds(self) -> float:
        """The time that a stage waits for its worker processes."""
        return max(benchmark.startup_seconds for benchmark in self.benchmarks.values())

    @property
    def fixed_finalization_seconds(self) -> float:
        """The time after training that does not depend on the number of images."""
        multiple = FINALIZATION_STARTUP_MULTIPLE + ONNX_STARTUP_MULTIPLE * self.exports_onnx
        return multiple * self.startup_seconds

    def estimate_run_seconds(
        self, network: str, config: TrainingConfig, reference_trial: RunResult | None = None
    ) -> float:
        """Estimate one run. A `reference_trial` with its hyperparameters refines the benchmark."""
        throughput = self.benchmarks[network].throughput
        # Under progressive resizing, a pruned trial may have seen only small images.
        if (
            reference_trial
            and reference_trial.status == "completed"
            and not reference_trial.spec.is_head_only
            and reference_trial.spec.config.training.start_size == config.start_size
        ):
            history = reference_trial.history
            validation_seconds = statistics.median(epoch["val_seconds"] for epoch in history)
            throughput = replace(
                throughput,
                training=statistics.median(epoch["photos_per_second"] for epoch in history),
                validation=self.image_counts["val"] / validation_seconds,
            )
        training_seconds = throughput.estimate_run_seconds(
            config, self.image_counts["train"], self.image_counts["val"]
        )
        return training_seconds + RUN_STARTUP_MULTIPLE * self.startup_seconds

    def estimate_trial_seconds(self, network: str, config: TrainingConfig) -> float:
        """Estimate one search trial that is not pruned."""
        throughput = self.benchmarks[network].head_throughput
        if throughput is None:
            return self.estimate_run_seconds(network, config)
        training_seconds = throughput.estimate_run_seconds(
            config, self.image_counts["train"], self.image_counts["val"]
        )
        return training_seconds + HEAD_STARTUP_MULTIPLE * self.startup_seconds

    def estimate_test_seconds(self, network: str) -> float:
        """Estimate predicting the test split with one model."""
        return self.image_counts["test"] / self.benchmarks[network].throughput.scoring

    def estimate_finalization_seconds(self, runs_per_network: int) -> float:
        """Estimate calibrating, evaluating on the gate and test splits, and registering."""
        image_count = self.calibration_image_count + self.image_counts["gate"]
        gate_seconds = [
            image_count / benchmark.throughput.scoring for benchmark in self.benchmarks.values()
        ]
        test_seconds = list(map(self.estimate_test_seconds, self.benchmarks)) * runs_per_network
        evaluation_seconds = self.estimate_makespan(gate_seconds)
        evaluation_seconds += self.estimate_makespan(test_seconds)
        return EVALUATION_MARGIN * evaluation_seconds + self.fixed_finalization_seconds

    def estimate_makespan(self, durations: Iterable[float]) -> float:
        """Estimate when the last of `durations` ends, if they start in order."""
        return max(compute_finish_times(durations, self.concurrent_runs))


def extrapolate_finalization_seconds(epoch: EpochMetrics, image_counts: dict[str, int]) -> float:
    """Estimate calibrating, gating and testing one model, from the validation time of `epoch`."""
    image_count = min(image_counts["train"], MAX_TRAIN_IMAGES_PER_DOMAIN)
    image_count += image_counts["val"] + image_counts["gate"] + image_counts["test"]
    return EVALUATION_MARGIN * epoch["val_seconds"] * image_count / image_counts["val"]


def compute_finish_times(durations: Iterable[float], worker_count: int) -> list[float]:
    """Return when each of `durations` ends, if they start in order as workers become free."""
    next_free_times = [0.0] * worker_count
    finish_times = []
    for duration in durations:
        finish_times.append(next_free_times[0] + duration)
        heapq.heapreplace(next_free_times, finish_times[-1])
    return finish_times
