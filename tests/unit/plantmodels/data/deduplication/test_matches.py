import numpy as np
import pytest
from PIL import Image

from plantmodels.data.deduplication.matches import find_matches
from plantmodels.data.deduplication.signatures import compute_signature
from tests.support.dataset_builder import COPY_TRANSFORMS, POWDER, draw_leaves, encode_jpeg


def compute_signatures(images):
    return [compute_signature(encode_jpeg(image)) for image in images]


@pytest.fixture(scope="module")
def originals():
    # A synthetic leaf with few lesions has too few keypoints.
    return draw_leaves(40, seed=3, label=POWDER)


@pytest.fixture(scope="module")
def original_signatures(originals):
    return compute_signatures(originals)


@pytest.mark.parametrize("transform", COPY_TRANSFORMS)
def test_transformed_copy_matches_only_its_original(originals, original_signatures, transform):
    copy_signatures = compute_signatures(map(COPY_TRANSFORMS[transform], originals[:8]))

    matches = find_matches([*original_signatures, *copy_signatures], np.arange(40, 48))

    actual = {(match.first, match.second) for match in matches if match.is_copy}
    assert actual == {(index, index + 40) for index in range(8)}


def test_different_leaves_on_one_backdrop_are_not_copies():
    texture = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    images = []
    for leaf in draw_leaves(30, seed=4):
        image = Image.fromarray(texture).resize((256, 256))
        image.paste(leaf, (64, 64))
        images.append(image)

    matches = find_matches(compute_signatures(images), np.arange(30))

    assert [match for match in matches if match.is_copy] == []
