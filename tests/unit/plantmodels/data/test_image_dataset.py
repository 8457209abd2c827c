from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.data.image_dataset import generate_shuffled_batches

STEP_COUNT = 60


def collect_indices(image_count, batch_size, start_step):
    batches = generate_shuffled_batches(image_count, batch_size, seed=7, start_step=start_step)
    return np.concatenate(list(islice(batches, STEP_COUNT - start_step)))


@given(st.integers(1, 40), st.integers(2, 16))
def test_epoch_has_every_image_once(image_count, batch_size):
    second_epoch = collect_indices(image_count, batch_size, 0)[image_count : 2 * image_count]
    assert sorted(second_epoch) == list(range(image_count))


@given(st.integers(1, 40), st.integers(2, 16), st.integers(0, 20))
def test_resumed_batches_equal_uninterrupted_batches(image_count, batch_size, start_step):
    expected = collect_indices(image_count, batch_size, 0)[start_step * batch_size :]
    assert np.array_equal(collect_indices(image_count, batch_size, start_step), expected)
