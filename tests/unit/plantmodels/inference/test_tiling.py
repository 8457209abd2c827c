import numpy as np
import pytest

from plantmodels.config import DecodeSpec
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.tiling import refine_with_tiles

CLASSES = ["healthy", "rust", "blight"]
# Each view of an image is its class probabilities, followed by its OOD score.
HEALTHY = (0.98, 0.01, 0.01, 0.2)
RUST = (0.01, 0.98, 0.01, 0.2)
BLIGHT = (0.01, 0.01, 0.98, 0.2)


def with_score(view, ood_score):
    return (*view[:-1], ood_score)


def create_predictions(views):
    views = np.array(views)
    return Predictions(CLASSES, views[:, :-1], views[:, -1])


class ViewBackend:
    """Takes views in place of pixels, and predicts what they state."""

    chunk_size = 8

    def __init__(self, healthy_classes=("healthy",), framing="whole"):
        self.healthy_classes = list(healthy_classes)
        self.decode_spec = DecodeSpec(8, framing)
        self.tile_count = 0

    def predict_batch(self, views):
        self.tile_count += len(views)
        return create_predictions(views)


def refine_images(backend, images):
    frames = create_predictions([frame for frame, _ in images])
    return refine_with_tiles(
        backend, frames, lambda indices: [(index, images[index][1]) for index in indices[::-1]]
    )


def classify(frame, *grids, backend=None):
    predictions = refine_images(backend or ViewBackend(), [(frame, list(grids))])
    return predictions.labels[0], predictions.statuses[0]


@pytest.mark.parametrize("frame", [HEALTHY, BLIGHT])
@pytest.mark.parametrize("frame_score", [0.7, 3])
def test_one_diseased_tile_decides_an_atypical_frame(frame, frame_score):
    tiles = [HEALTHY, HEALTHY, RUST, HEALTHY]

    assert classify(with_score(frame, frame_score), tiles) == ("rust", "ok")


def test_healthy_tiles_clear_an_atypical_diseased_frame():
    assert classify(with_score(RUST, 0.9), [HEALTHY, HEALTHY]) == ("healthy", "ok")


def test_diseased_tile_makes_a_typical_healthy_frame_unsure():
    assert classify(HEALTHY, [HEALTHY, with_score(RUST, 0.9)])[1] == "unsure"


def test_unfamiliar_tile_does_not_contradict_the_frame():
    assert classify(HEALTHY, [HEALTHY, with_score(RUST, 1.5)]) == ("healthy", "ok")


def test_less_familiar_healthy_tiles_do_not_clear_a_diseased_frame():
    assert classify(with_score(RUST, 0.7), [with_score(HEALTHY, 0.8)] * 2) == ("rust", "ok")


def test_one_familiar_tile_does_not_make_an_image_familiar():
    tiles = [RUST, *[with_score(RUST, 2)] * 3]

    assert classify(with_score(RUST, 2), tiles)[1] == "unfamiliar"


def test_familiar_healthy_tiles_do_not_vouch_for_an_unfamiliar_diseased_one():
    tiles = [with_score(RUST, 2), *[HEALTHY] * 3]

    assert classify(with_score(RUST, 2), tiles)[1] == "unfamiliar"


def test_finer_grid_finds_what_the_coarse_one_misses():
    assert classify(HEALTHY, [HEALTHY] * 2, [RUST, *[HEALTHY] * 7])[1] == "unsure"


@pytest.mark.parametrize(
    ("frame", "coarse_tile", "expected_count"),
    [
        (RUST, RUST, 0),
        (with_score(HEALTHY, 0.9), RUST, 2),
        (with_score(HEALTHY, 2), with_score(HEALTHY, 2), 2),
        (HEALTHY, HEALTHY, 10),
    ],
)
def test_tiles_are_predicted_only_until_the_result_is_settled(frame, coarse_tile, expected_count):
    backend = ViewBackend()

    classify(frame, [coarse_tile] * 2, [HEALTHY] * 8, backend=backend)

    assert backend.tile_count == expected_count


def test_finer_grid_does_not_undo_a_contradiction():
    frame = with_score(HEALTHY, 0.5)
    coarse_tiles = [with_score(HEALTHY, 0.5), (0.15, 0.84, 0.01, 0.5)]

    assert classify(frame, coarse_tiles, [HEALTHY] * 8) == ("healthy", "unsure")


def test_center_framing_keeps_the_frame():
    backend = ViewBackend(framing="center")

    assert classify(HEALTHY, [RUST, RUST], backend=backend) == ("healthy", "ok")


@pytest.mark.parametrize("frame_score", [0.25, 0.9])
def test_disagreeing_tiles_are_unsure_if_no_class_is_known_as_healthy(frame_score):
    backend = ViewBackend(healthy_classes=[])
    tiles = [HEALTHY, HEALTHY, HEALTHY, RUST]

    assert classify(with_score(HEALTHY, frame_score), tiles, backend=backend)[1] == "unsure"


def test_two_healthy_classes_do_not_contradict_each_other():
    backend = ViewBackend(healthy_classes=["healthy", "blight"])

    assert classify(HEALTHY, [HEALTHY, BLIGHT], backend=backend) == ("healthy", "ok")


@pytest.mark.parametrize("healthy_classes", [[], ["healthy"], CLASSES])
def test_each_result_is_a_distribution_and_independent_of_the_batch(healthy_classes):
    rng = np.random.default_rng(0)

    def sample_views(count):
        return [(*rng.dirichlet([0.2] * 3), rng.uniform(0, 1.5)) for _ in range(count)]

    images = [
        (frame, [sample_views(count) for count in (2, 6)[: rng.integers(3)]])
        for frame in sample_views(100)
    ]
    backend = ViewBackend(healthy_classes)

    actual = refine_images(backend, images)

    expected = Predictions.concatenate([refine_images(backend, [image]) for image in images])
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    np.testing.assert_array_equal(actual.ood_scores, expected.ood_scores)
    np.testing.assert_allclose(actual.probabilities.sum(axis=1), 1)
