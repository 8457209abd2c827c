import faiss
import numpy as np
import pytest

from plantmodels.data.deduplication import keypoints


@pytest.mark.parametrize("feature_count", [100, 5000])
def test_features_go_to_the_cells_that_faiss_would_choose(feature_count):
    shape = (feature_count, keypoints.FEATURE_DIMENSIONS)
    features = np.random.default_rng(0).integers(0, 255, shape).astype(np.float32)
    expected_index = keypoints._create_search_index(feature_count)
    expected_index.train(features)
    actual_index = faiss.clone_index(expected_index)

    expected_index.add(features)
    for chunk in np.array_split(features, 3):
        keypoints._add_features(actual_index, chunk)

    _, expected_neighbors = expected_index.search(features, keypoints.NEIGHBOR_COUNT)
    _, actual_neighbors = actual_index.search(features, keypoints.NEIGHBOR_COUNT)
    assert (actual_neighbors == expected_neighbors).mean() > 0.999
