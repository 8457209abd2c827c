import io

import pytest
from PIL import Image, ImageOps

from plantmodels.common.errors import PlantlabError
from plantmodels.data import edits
from plantmodels.data.config import SplitConfig
from plantmodels.data.ingestion import regroup_records
from plantmodels.data.manifest import EXCLUDED
from plantmodels.data.merge import merge_manifests
from plantmodels.data.splitting.hold_outs import create_hold_out
from tasks.datasets.summaries import log_hold_outs
from tests.support.dataset_builder import draw_leaves, encode_jpeg
from tests.support.sheets import create_noise_files, index_by_path

HILL = [create_hold_out("Farm", "Hill ")]
FARMS = ("hill", "valley", "coast")


def create_farm_files(numbers=range(18)):
    """Return files whose numbers alternate between the farms."""
    return create_noise_files(
        *(
            f"farm={FARMS[number % 3]}/{label}/{label}{number}.png"
            for number in numbers
            for label in ("rust", "scab")
        )
    )


def get_splits(manifest, farm):
    return {record.split for record in manifest.records if record.get_column("farm") == farm}


def assert_groups_have_one_split(manifest):
    records = [record for record in manifest.all_records if record.split != EXCLUDED]
    assert len({(record.group, record.split) for record in records}) == len(
        {record.group for record in records}
    )


def hold_out_hill(dataset):
    return dataset.apply_edit(
        lambda manifest: regroup_records(
            manifest.all_records, manifest, dataset.cache, SplitConfig(), None, HILL
        )
    )


def test_farm_is_the_test_split_in_later_additions_too(dataset):
    first = dataset.add_files(create_farm_files(), hold_outs=HILL).manifest
    first.validate_trainable()
    assert dataset.add_files(create_farm_files()).manifest == first

    manifest = dataset.add_files(create_farm_files(range(18, 24)), origin="later").manifest

    assert get_splits(manifest, "hill") == {"test"}
    assert get_splits(manifest, "valley") | get_splits(manifest, "coast") == {
        "train",
        "val",
        "gate",
    }
    assert dataset.store.load_manifest().hold_outs == tuple(HILL)
    assert dataset.store.count_trained_hold_outs(first.id) == 0


def test_late_rule_moves_only_the_farm(dataset):
    previous = dataset.add_files(create_farm_files()).manifest
    manifest = hold_out_hill(dataset)

    assert get_splits(manifest, "hill") == {"test"}
    moved_paths = {record.path for record in set(manifest.records) - set(previous.records)}
    assert all(path.startswith("farm=hill/") for path in moved_paths)
    assert_groups_have_one_split(manifest)
    trained_count = sum("hill" in record.path for record in previous.get_split("train"))
    assert dataset.store.count_trained_hold_outs(previous.id) == trained_count > 0
    assert edits.restore_version(manifest, previous).hold_outs == tuple(HILL)


def test_photo_that_gains_the_column_moves_to_test(dataset):
    dataset.add_files(create_farm_files(), hold_outs=HILL)
    files = create_noise_files("x.png")
    dataset.add_files(files, origin="later", labels="file,label,split\nx.png,rust,train\n")
    sheet = "file,label,farm\nx.png,rust,HILL.\n"
    manifest = dataset.add_files(files, origin="later", labels=sheet).manifest
    assert index_by_path(manifest)["x.png"].split == "test"


def test_misspelled_and_missing_farms_are_reported(dataset, caplog):
    previous = dataset.add_files(create_farm_files(range(6)), hold_outs=HILL).manifest
    files = create_noise_files("farm=hil/rust/x.png", "rust/y.png")
    log_hold_outs(previous, dataset.add_files(files, origin="later").manifest)
    assert "the farm 'hil' are not held out" in caplog.text
    assert "1 photos have no farm" in caplog.text


def test_copy_on_another_farm_is_excluded(dataset):
    original = encode_jpeg(draw_leaves(1, seed=3)[0])
    copy = encode_jpeg(ImageOps.mirror(Image.open(io.BytesIO(original))))
    files = {"farm=hill/rust/a.jpg": original, "farm=valley/rust/b.jpg": copy}
    manifest = dataset.add_files(create_farm_files() | files, hold_outs=HILL).manifest
    assert [index_by_path(manifest)[path].split for path in files] == ["test", EXCLUDED]
    assert dataset.add_files(create_farm_files() | files).manifest == manifest


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([("farm", "hil")], "did you mean 'hill'"),
        ([("fram", "hill")], "did you mean 'farm'"),
        ([("farm", farm) for farm in FARMS], "no photo to train on"),
        ([("domain", "lab")], "no photo to train on"),
    ],
)
def test_unusable_rule_stores_nothing(dataset, rules, message):
    hold_outs = [create_hold_out(*rule) for rule in rules]
    with pytest.raises(PlantlabError, match=message):
        dataset.add_files(create_farm_files(range(3)), hold_outs=hold_outs)
    assert not dataset.store.read_commits()


def test_merge_applies_one_clones_rule_to_the_others_photos(dataset):
    base = dataset.add_files(create_farm_files()).manifest
    extended = dataset.add_files(create_farm_files(range(18, 24)), origin="later").manifest
    held = regroup_records(base.all_records, base, dataset.cache, SplitConfig(), None, HILL)
    for sides in ((held, extended), (extended, held)):
        manifest, conflicts = merge_manifests(base, *sides, dataset.cache)
        assert (get_splits(manifest, "hill"), conflicts) == ({"test"}, [])
        assert manifest.hold_outs == tuple(HILL)
        assert_groups_have_one_split(manifest)
