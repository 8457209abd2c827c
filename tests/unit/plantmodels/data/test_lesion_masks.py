"""Matching lesion masks to images, and the rule for lesion pixels."""

import numpy as np
import pytest
from PIL import Image

from plantmodels.common.errors import PlantlabError
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.lesion_masks import MaskSet, match_masks
from plantmodels.data.sources import Source
from tests.support.images import encode_image

# Columns of background, leaf and lesion, each as wide as a JPEG block
REGIONS = np.tile(np.repeat([0, 1, 2], 8), (8, 1))
BLACK = (0, 0, 0)
RED = (128, 0, 0)


def encode_mask(values, dtype=np.uint8, mode=None, image_format="PNG"):
    """Return a mask file that has one of `values` in each of the three REGIONS."""
    image = Image.fromarray(np.array(values, dtype)[REGIONS])
    if mode:
        image = image.convert(mode, palette=Image.Palette.ADAPTIVE)
    return encode_image(image, image_format)


def inspect_files(*files):
    readers = {str(index): lambda data=data: data for index, data in enumerate(files)}
    return MaskSet.inspect_masks(Source("masks", readers), readers)


@pytest.mark.parametrize(
    "data",
    [
        encode_mask([0, 128, 255]),
        encode_mask([0, 128, 255], mode="P"),
        encode_mask([0, 128, 255], mode="RGB", image_format="JPEG"),
        encode_mask([0, 0, 255], mode="1"),
        encode_mask([0, 0, 1]),
        encode_mask([0, 1, 2]),
        encode_mask([0, 1, 2], np.uint16),
        encode_mask([0, 32896, 65535], np.uint16),
        encode_mask([BLACK, BLACK, RED], mode="P"),
        encode_mask([(255, 255, 255, 0), (0, 255, 0, 0), (*RED, 255)]),
    ],
    ids=range(10),
)
def test_encodings_give_the_same_lesion(data):
    is_lesion = inspect_files(data).load_mask("0", REGIONS.shape)
    np.testing.assert_array_equal(is_lesion, REGIONS == 2)


@pytest.mark.parametrize(("leaf", "lesion"), [(128, 255), (1, 2)])
def test_healthy_leaf_has_no_lesion(leaf, lesion):
    mask_set = inspect_files(encode_mask([0, leaf, leaf]), encode_mask([0, leaf, lesion]))
    assert not mask_set.load_mask("0", REGIONS.shape).any()


@pytest.mark.parametrize(
    "values", [[BLACK, (0, 128, 0), RED], [0, 1, 3], [0, 1, 255], [0, 128, 128]], ids=str
)
def test_ambiguous_or_empty_masks_are_refused(values):
    with pytest.raises(PlantlabError, match="255 for lesions"):
        inspect_files(encode_mask(values))


def test_mask_is_resized_only_at_the_same_aspect_ratio():
    mask_set = inspect_files(encode_mask([0, 128, 255]))
    np.testing.assert_array_equal(mask_set.load_mask("0", (1, 3)), [[False, False, True]])
    with pytest.raises(UnreadableImageError, match="24x8"):
        mask_set.load_mask("0", (24, 8))


@pytest.mark.parametrize(
    "mask_path", ["Leaf.1.png", "x/leaf.1_mask.PNG", "leaf.1.jpg.png", "leaf.1.jpg-gt.png"]
)
def test_mask_matches_by_name(mask_path):
    matches = match_masks(["rust/leaf.1.JPG", "rust/leaf.2.jpg"], [mask_path])
    assert matches == {"rust/leaf.1.JPG": mask_path}


def test_equal_names_match_only_by_directory():
    image_paths = ["rust/images/1.jpg", "scab/images/1.jpg"]
    assert match_masks(image_paths, ["1.png"]) == {}
    matches = match_masks(image_paths, ["scab/1.png", "rust/1.png"])
    assert matches == {"rust/images/1.jpg": "rust/1.png", "scab/images/1.jpg": "scab/1.png"}
