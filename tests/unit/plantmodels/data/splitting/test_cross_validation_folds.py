from hypothesis import given
from hypothesis import strategies as st

from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.splitting.overlays import apply_overlay, format_fold_name

GROUP_IDS = st.lists(st.integers(0, 40), min_size=1, max_size=200)
FOLD_COUNTS = st.integers(3, 10)


def create_manifest(group_ids, class_count):
    return Manifest(
        [
            ImageRecord(
                f"{index:05}", "", "", f"c{index % class_count}", "lab", group=str(group_id)
            )
            for index, group_id in enumerate(group_ids)
        ]
    )


def create_folds(manifest, fold_count, is_grouped):
    names = [format_fold_name(fold, fold_count, is_grouped) for fold in range(1, fold_count + 1)]
    return [apply_overlay(manifest, name) for name in names]


@given(GROUP_IDS, FOLD_COUNTS, st.booleans())
def test_each_image_is_tested_in_exactly_one_fold(group_ids, fold_count, is_grouped):
    manifest = create_manifest(group_ids, class_count=3)
    folds = create_folds(manifest, fold_count, is_grouped)
    tested_hashes = [record.sha256 for fold in folds for record in fold.get_split("test")]
    assert sorted(tested_hashes) == [record.sha256 for record in manifest.records]


@given(GROUP_IDS, FOLD_COUNTS)
def test_grouped_folds_keep_each_group_in_one_split(group_ids, fold_count):
    for fold in create_folds(create_manifest(group_ids, class_count=3), fold_count, True):
        assert len({(record.group, record.split) for record in fold.records}) == len(set(group_ids))


def test_five_folds_split_seven_one_two():
    fold = apply_overlay(create_manifest(range(200), class_count=2), "random-fold-5-of-5")
    assert fold.count_by_split() == {"train": 140, "val": 20, "test": 40}
