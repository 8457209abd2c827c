"""Time to accuracy: from a directory of images to a fine-tuned ResNet-50's validation accuracy.

The baseline is given plantlab's split. plantlab's time includes creating it, and process start-up.
"""

import time

from benchmarks.harness import BenchmarkHarness, format_set_options, print_comparison, run_command
from benchmarks.history import load_run_histories
from benchmarks.plain.finetune import BASELINE_NETWORK
from plantmodels import create_model

# These give ResNet-50 the epochs and image sizes of the default configuration.
DEFAULT_SCHEDULE_OPTIONS = format_set_options(
    "train.epochs=4", "train.image_size=160", "train.start_size=0.6", "train.zoom=1"
)
# The network, its target speedup and its options for `plantlab train`
CASES: list[tuple[str, float, list[str]]] = [
    ("ea-hfa", 3, format_set_options("networks.ea-hfa.transformer=none")),
    (BASELINE_NETWORK, 2, DEFAULT_SCHEDULE_OPTIONS),
]


def run_benchmark(harness: BenchmarkHarness) -> None:
    """Print when each network first reaches the baseline's final validation accuracy."""
    create_model(BASELINE_NETWORK, 2)  # downloads the weights, outside the timing
    split_directory = harness.get_split_directory()
    baseline = run_command(harness.work_directory, "benchmarks.plain.finetune", split_directory)
    target_accuracy = float(baseline.stdout)
    for network, target_speedup, options in CASES:
        workspace = harness.work_directory / f"accuracy-{network.partition('.')[0]}"
        start_time = time.time()
        ingestion_seconds = harness.create_workspace(workspace)
        training = run_command(workspace, "plantlab", "train", f"--model={network}", *options)
        (history,) = load_run_histories(workspace)
        curve = [(epoch["val_accuracy"], epoch["time"] - start_time) for epoch in history.epochs]
        curve_text = ", ".join(f"{accuracy:.1%} at {seconds:.0f} s" for accuracy, seconds in curve)
        total_seconds = ingestion_seconds + training.seconds
        note = f"Epochs: {curve_text}. Registered and tested at {total_seconds:.0f} s."
        title = f"Images to {target_accuracy:.1%}, {network}"
        times_at_target = [seconds for accuracy, seconds in curve if accuracy >= target_accuracy]
        if times_at_target:
            seconds = min(times_at_target)
            print_comparison(title, baseline.seconds, seconds, "s", target_speedup, note)
        else:
            print(f"{title}: baseline {baseline.seconds:.0f} s, plantlab never: MISSED. {note}")
