"""The benchmarks that prove a GPU host: `python -m benchmarks gpu`."""
