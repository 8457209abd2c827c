from hypothesis import given
from hypothesis import strategies as st

from plantmodels.training.data import MAX_OVERSAMPLING_COUNT, compute_oversampling_counts


@given(st.integers(200, 2000), st.integers(0, 200), st.integers(1, 200))
def test_oversampling_balances_domains_and_favors_new_images(lab_count, old_count, new_count):
    domains = ["lab"] * lab_count + ["field"] * (old_count + new_count)
    is_new = [False] * (lab_count + old_count) + [True] * new_count

    counts = compute_oversampling_counts(domains, is_new)

    lab_fraction = counts[:lab_count].sum() / counts.sum()
    assert 1 <= counts.min() <= counts.max() <= MAX_OVERSAMPLING_COUNT
    assert lab_fraction > 0.35
    assert 1 - lab_fraction > 0.35 or counts[-1] == MAX_OVERSAMPLING_COUNT
    assert counts[-1] >= counts[lab_count]


def test_one_domain_without_new_images_is_not_oversampled():
    assert compute_oversampling_counts(["lab"] * 3, [False] * 3).tolist() == [1, 1, 1]
