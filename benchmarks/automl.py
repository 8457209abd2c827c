"""Time a directory of images to a model, with AutoGluon and with `plantlab train`.

    python -m benchmarks.automl DIRECTORY PYTHON [--autogluon-preset NAME] [--presets NAME ...]

PYTHON is the interpreter of an environment that has `autogluon.multimodal`. AutoGluon gets
plantlab's splits, and its time omits making them and scoring. plantlab's is the whole command's.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, clear_service_variables, run_command
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import open_registry

BASELINE_SCRIPT = Path(__file__).parent / "plain" / "automl.py"


def print_row(name: str, seconds: float, gate_accuracy: float, test_accuracy: float) -> None:
    print(f"| {name} | {seconds:.0f} s | {gate_accuracy:.1%} | {test_accuracy:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("python", type=Path)
    parser.add_argument("--autogluon-preset", default="high_quality")
    parser.add_argument("--presets", nargs="+", default=["quick", "default"])
    options = parser.parse_args()
    clear_service_variables()
    print("| Tool | Time | Gate top-1 | Test top-1 |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        harness = BenchmarkHarness(options.directory.resolve(), None, root, round_count=1)
        arguments = [BASELINE_SCRIPT, harness.get_split_directory(), options.autogluon_preset]
        command = [options.python.absolute(), "-P", *arguments]
        output = subprocess.check_output(command, cwd=root, text=True)
        result = json.loads(output.splitlines()[-1])
        name = f"AutoGluon, {options.autogluon_preset}"
        print_row(name, result["seconds"], result["gate"], result["test"])

        for preset in options.presets:
            workspace = root / f"workspace-{preset}"
            run_command(workspace, "plantlab", "init")
            train_options = (f"--data={harness.image_directory}", f"--preset={preset}")
            seconds = run_command(workspace, "plantlab", "train", *train_options).seconds
            registry = open_registry(Workspace(workspace))
            metrics = registry.client.get_run(str(registry.get_version("1").run_id)).data.metrics
            name = f"plantlab, {preset}"
            print_row(name, seconds, metrics["gate_accuracy"], metrics["test_accuracy"])


if __name__ == "__main__":
    main()
