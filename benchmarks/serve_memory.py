"""Measure the memory of `plantlab serve` under large uploads, and a small request's latency.

python -m benchmarks.serve_memory
"""

import io
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from benchmarks.contention import TRAINER_COMMAND, start_server, time_command
from benchmarks.harness import REPOSITORY_ROOT, clear_service_variables

UPLOAD_COUNT = 16


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Return `image` as a file in `image_format`, with the fastest PNG compression."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, compress_level=1)
    return buffer.getvalue()


def create_noise_image(size: int) -> Image.Image:
    """Return an incompressible square image, `size` pixels wide."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8))


def format_memory(pid: int) -> str:
    """Return the current and the peak resident memory of the process `pid`."""
    status = Path(f"/proc/{pid}/status").read_text()
    resident_kb, peak_kb = (
        int(re.findall(rf"{key}:\s+(\d+)", status)[0]) for key in ("VmRSS", "VmHWM")
    )
    return f"{resident_kb / 2**10:.0f} MB resident, {peak_kb / 2**10:.0f} MB at the peak"


def measure_server(workspace: Path) -> None:
    """Serve `workspace`, and print its memory and latency when idle and under each workload."""
    small_image = encode_image(create_noise_image(256), "JPEG")
    large_image = encode_image(create_noise_image(3200), "PNG")
    workloads = {
        f"{UPLOAD_COUNT} uploads of 30 MB": [large_image] * UPLOAD_COUNT,
        "108 megapixels, RGB": [encode_image(Image.new("RGB", (12000, 9000), "green"), "PNG")],
        "108 megapixels, RGBA": [encode_image(Image.new("RGBA", (12000, 9000), "green"), "PNG")],
    }
    with start_server(workspace, {}) as (pid, url):
        limits = httpx.Limits(max_keepalive_connections=0)
        client = httpx.Client(base_url=url, timeout=600, limits=limits, trust_env=False)

        def time_request(image: bytes) -> float:
            return client.post("/predict", content=image).raise_for_status().elapsed.total_seconds()

        time_request(small_image)
        print(f"Idle: {format_memory(pid)}; small image {time_request(small_image):.2f} s")
        for name, images in workloads.items():
            with ThreadPoolExecutor(len(images)) as pool:
                uploads = [pool.submit(time_request, image) for image in images]
                latencies: list[float] = []
                while not latencies or not all(upload.done() for upload in uploads):
                    time.sleep(0.2)
                    latencies.append(time_request(small_image))
            slowest_upload = max(upload.result() for upload in uploads)
            print(
                f"After {name} ({slowest_upload:.1f} s): {format_memory(pid)}; "
                f"small image {statistics.median(latencies):.2f} s, at most {max(latencies):.2f} s"
            )


def main() -> None:
    clear_service_variables()
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    with tempfile.TemporaryDirectory() as directory:
        time_command([*TRAINER_COMMAND, "register", "ea-hfa"], Path(directory), {})
        measure_server(Path(directory))


if __name__ == "__main__":
    main()
