"""Benchmark plantlab against the baselines in `benchmarks/plain`.

    python -m benchmarks DIRECTORY [--leaves FILE] [--rows ROW ...] [--rounds 3] [--work DIRECTORY]
    python -m benchmarks gpu DIRECTORY [--leaves FILE]

DIRECTORY has one subdirectory of images per class. Each measurement runs in a new process, and the
implementations alternate. `accuracy` and `sweep` are slow, and always run one round.
"""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkHarness, clear_service_variables, describe_hardware

ROW_NAMES = ("training", "accuracy", "sweep", "one_photo", "predict", "commands")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--leaves", type=Path, help="an annotation file of leaf ids")
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="caches workspaces and trained models")
    options = parser.parse_args()
    clear_service_variables()
    print(describe_hardware(), flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        harness = BenchmarkHarness(
            image_directory=options.directory.resolve(),
            leaf_id_path=options.leaves.resolve() if options.leaves else None,
            work_directory=(options.work or Path(temporary_directory)).resolve(),
            round_count=options.rounds,
        )
        for row_name in options.rows:
            import_module(f"benchmarks.rows.{row_name}").run_benchmark(harness)


if __name__ == "__main__":
    if sys.argv[1:2] == ["gpu"]:
        import_module("benchmarks.gpu.main").main(sys.argv[2:])
    else:
        main()
