import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.data.splitting.overlays import apply_overlay, format_leave_out_name

ONE_GROUP_MANIFEST = Manifest(
    [ImageRecord(str(index), "", "", "a", "lab", group="0", split="train") for index in range(200)]
)


def test_random_overlay_ignores_groups():
    counts = apply_overlay(ONE_GROUP_MANIFEST, "random-7-1-2").count_by_split()
    assert counts == {"train": 140, "val": 20, "test": 40}


def test_overlay_id_has_version_and_overlay_name():
    manifest = apply_overlay(ONE_GROUP_MANIFEST, "random-7-2-1")
    assert manifest.id == f"{ONE_GROUP_MANIFEST.id}+random-7-2-1"


def test_last_fold_is_accepted():
    counts = apply_overlay(ONE_GROUP_MANIFEST, "random-fold-5-of-5").count_by_split()
    assert counts == {"train": 140, "val": 20, "test": 40}


def test_fold_above_fold_count_is_refused():
    with pytest.raises(PlantlabError, match=r"'grouped-fold-6-of-5'.* 1 to 5"):
        apply_overlay(ONE_GROUP_MANIFEST, "grouped-fold-6-of-5")


def test_left_out_value_is_tested_and_its_groups_are_not_trained_on():
    rows = [
        ("Hill/2 = top", "1", "train", "test"),
        ("Hill/2 = top", "2", "gate", "test"),
        ("lake", "1", "train", "excluded"),  # a near-duplicate of the first
        ("lake", "3", "train", "train"),
        ("", "4", "val", "val"),
        ("lake", "5", "test", "excluded"),
    ]
    records = [
        ImageRecord(str(index), "", "", "a", "lab", None, "", group, split, columns=columns)
        for index, (farm, group, split, _) in enumerate(rows)
        for columns in [(("farm", farm),) if farm else ()]
    ]

    manifest = apply_overlay(Manifest(records), format_leave_out_name("farm", "Hill/2 = top"))

    assert [record.split for record in manifest.records] == [row[-1] for row in rows]
    with pytest.raises(PlantlabError, match="did you mean 'lake'"):
        apply_overlay(Manifest(records), "without-Farm=lakke")
