"""Write synthetic leaf images into a workspace's inbox."""

import zlib

import numpy as np

from plantmodels.data.synthetic import draw_leaf

HEALTHY = "synthetic_healthy"
YELLOW_PATCHES = "synthetic_yellow_patches"


def upload_images(workspace, subdirectory, true_label, image_count, transform=None):
    """Write `image_count` new images of the class `true_label` to `inbox/<subdirectory>`."""
    directory = workspace.root / "inbox" / subdirectory
    directory.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(zlib.crc32(subdirectory.encode()))
    for _ in range(image_count):
        image = draw_leaf(true_label, generator)
        if transform:
            image = transform(image)
        image.save(directory / f"{generator.bytes(6).hex()}.jpg")
