"""The rows of `python -m benchmarks`. Each module defines `run_benchmark(harness)`."""
