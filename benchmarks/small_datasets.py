"""Sample small datasets of repeatedly photographed leaves from a set with known leaf ids."""

import io
import random
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

import cv2
import numpy as np
from PIL import ExifTags, Image

from plantmodels.data.sources import FileReader, Source

REAL_SHOT_COUNT = 4
TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Scenario:
    """How a dataset's leaves are photographed, named and split by the user."""

    leaf_count: int = 9  # per class
    shot_range: tuple[int, int] = (4, 4)  # per leaf; shots after the fourth are simulated
    is_renumbered: bool = True  # IMG_0001.jpg onwards, with no gap between leaves
    is_one_session: bool = True  # leaves that were photographed one after another
    has_times: bool = False  # simulated: 2 to 8 s between shots, and 0 to 30 s more between leaves
    test_unit: Literal["", "leaf", "photo"] = ""  # the sampling unit of a test directory


def list_leaves(leaf_ids: Mapping[str, str]) -> dict[str, list[list[str]]]:
    """Return each class's fully photographed leaves, as lists of paths, in camera order."""

    def get_camera_name(path: str) -> str:
        return re.split("___|/", path)[-1]

    paths_by_leaf = defaultdict(list)
    for path in sorted(leaf_ids, key=get_camera_name):
        paths_by_leaf[leaf_ids[path]].append(path)
    leaves_by_class = defaultdict(list)
    for paths in paths_by_leaf.values():
        if len(paths) == REAL_SHOT_COUNT:
            leaves_by_class[paths[0].partition("/")[0]].append(paths)
    return dict(sorted(leaves_by_class.items()))


def sample_dataset(
    source: Source, leaves_by_class: Mapping[str, list[list[str]]], scenario: Scenario, seed: int
) -> tuple[Source, dict[str, str]]:
    """Return a dataset for `scenario`, and the leaf id of each of its paths."""
    rng = random.Random(seed)
    files: dict[str, FileReader] = {}
    leaf_ids = {}
    capture_time = datetime(2026, 5, 1, 9)
    for label, leaves in leaves_by_class.items():
        if scenario.is_one_session:
            start = rng.randrange(len(leaves) - scenario.leaf_count + 1)
            leaf_indices = list(range(start, start + scenario.leaf_count))
        else:
            leaf_indices = sorted(rng.sample(range(len(leaves)), scenario.leaf_count))
        for leaf_index in leaf_indices:
            paths = leaves[leaf_index]
            capture_time += timedelta(seconds=rng.uniform(0, 30))
            is_test = rng.random() < TEST_FRACTION
            for shot_index in range(rng.randint(*scenario.shot_range)):
                capture_time += timedelta(seconds=rng.uniform(2, 8))
                path = paths[min(shot_index, REAL_SHOT_COUNT - 1)]
                data = source.files[path]()
                if shot_index >= REAL_SHOT_COUNT:
                    data = simulate_shot(source.files[rng.choice(paths)](), rng)
                if scenario.has_times:
                    data = insert_capture_time(data, capture_time)
                if scenario.is_renumbered:
                    path = f"{label}/IMG_{len(files) + 1:04}.jpg"
                if scenario.test_unit == "photo":
                    is_test = rng.random() < TEST_FRACTION
                if scenario.test_unit:
                    path = f"{'test' if is_test else 'train'}/{path}"
                files[path] = partial(bytes, data)
                leaf_ids[path] = paths[0]
    return Source("photos", files), leaf_ids


def simulate_shot(data: bytes, rng: random.Random) -> bytes:
    """Rotate, deform and re-expose an image, so that it is not a copy of the original."""
    pixels = np.rot90(np.asarray(Image.open(io.BytesIO(data)).convert("RGB")), rng.randrange(4))
    height, width, _ = pixels.shape
    generator = np.random.default_rng(rng.getrandbits(32))
    offsets = cv2.resize(generator.normal(0, width / 20, (5, 5, 2)), (width, height))
    coordinates = np.dstack(np.meshgrid(np.arange(width), np.arange(height))) + offsets
    x, y = coordinates.astype(np.float32).transpose(2, 0, 1)
    warped = cv2.remap(pixels, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    gains = generator.uniform(0.9, 1.1) * generator.uniform(0.99, 1.01, 3)
    buffer = io.BytesIO()
    Image.fromarray((warped * gains).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def insert_capture_time(data: bytes, capture_time: datetime) -> bytes:
    """Return the image `data` as a JPEG whose EXIF DateTimeOriginal is `capture_time`."""
    exif = Image.Exif()
    timestamp = capture_time.strftime("%Y:%m:%d %H:%M:%S")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
    buffer = io.BytesIO()
    Image.open(io.BytesIO(data)).convert("RGB").save(buffer, "JPEG", quality=95, exif=exif)
    return buffer.getvalue()
