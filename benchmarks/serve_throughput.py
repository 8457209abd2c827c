"""Measure the requests per second of `plantlab serve`, for one client and for many.

python -m benchmarks.serve_throughput WORKSPACE IMAGE_DIRECTORY [--seconds S] [--rounds N]
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import httpx

from benchmarks.contention import start_server
from benchmarks.harness import REPOSITORY_ROOT, clear_service_variables
from plantmodels.data.sources import walk_files

CLIENT_COUNTS = (1, 16)
IMAGE_COUNT = 200


def measure_rate(url: str, images: list[bytes], client_count: int, seconds: float) -> float:
    """Return the requests per second of `client_count` clients that each wait for their answer."""
    clients = [
        httpx.Client(base_url=url, timeout=600, trust_env=False) for _ in range(client_count)
    ]
    start_time = time.monotonic()

    def send_requests(client_index: int) -> int:
        request_count = 0
        with clients[client_index] as client:
            for image in islice(cycle(images), client_index * len(images) // client_count, None):
                client.post("/predict", content=image).raise_for_status()
                request_count += 1
                if time.monotonic() - start_time > seconds:
                    break
        return request_count

    with ThreadPoolExecutor(client_count) as pool:
        request_count = sum(pool.map(send_requests, range(client_count)))
    return request_count / (time.monotonic() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="Its champion is served.")
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    clear_service_variables()
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    paths = [path for path in walk_files(options.image_directory) if path.suffix.lower() == ".jpg"]
    images = [path.read_bytes() for path in paths[:: max(1, len(paths) // IMAGE_COUNT)]]
    with start_server(options.workspace, {}) as (_, url):
        measure_rate(url, images, max(CLIENT_COUNTS), seconds=1)
        rounds = [
            [measure_rate(url, images, count, options.seconds) for count in CLIENT_COUNTS]
            for _ in range(options.rounds)
        ]
    single_rate, concurrent_rate = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"Requests a second: {single_rate:.1f} for one client, {concurrent_rate:.1f} for "
        f"{max(CLIENT_COUNTS)}: {concurrent_rate / single_rate:.2f}x"
    )


if __name__ == "__main__":
    main()
