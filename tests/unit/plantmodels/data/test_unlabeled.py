import io

import numpy as np
from PIL import Image, ImageOps

from plantmodels.data.synthetic import SYNTHETIC_CLASSES, draw_leaf
from plantmodels.data.unlabeled import select_unlabeled_images
from tests.support.images import encode_image


def test_copies_of_held_out_images_and_damaged_files_are_left_out(ingested_dataset):
    cache = ingested_dataset.cache
    manifest = cache.store.load_manifest()
    files = {"damaged": b"not an image"}
    for split in ("train", "val", "gate", "test"):
        image = Image.open(io.BytesIO(cache.store.read_image(manifest.get_split(split)[0])))
        files[split] = encode_image(ImageOps.mirror(image), "JPEG", quality=80)
    label = sorted(SYNTHETIC_CLASSES)[0]
    files["new"] = encode_image(draw_leaf(label, np.random.default_rng(12345)), "JPEG", quality=80)

    assert select_unlabeled_images(list(files), files.get, cache, manifest) == ["train", "new"]
