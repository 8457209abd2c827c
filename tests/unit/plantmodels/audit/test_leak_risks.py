import pytest

from plantmodels.audit.leak_risks import LeakRisks, assess_leak_risks
from tests.support.dataset_builder import DatasetBuilder, draw_leaves, encode_jpeg


@pytest.fixture
def dataset(tmp_path):
    return DatasetBuilder(tmp_path)


@pytest.fixture
def ingestion_result(dataset):
    """Four numbered images, and five with no order, two of which have leaf ids."""
    paths = [f"a/IMG_{index}.jpg" for index in range(4)] + [f"b/{name}.jpg" for name in "vwxyz"]
    files = dict(zip(paths, map(encode_jpeg, draw_leaves(9, seed=0)), strict=True))
    return dataset.add_files(files, groups="file,leaf\nv.jpg,1\nw.jpg,2\n")


def test_risks_count_missing_ids_missing_order_and_cut_bursts(dataset, ingestion_result):
    risks = assess_leak_risks(
        ingestion_result.previous_manifest, ingestion_result.manifest, dataset.cache
    )
    assert risks == LeakRisks(unidentified_count=7, unordered_count=3, cut_burst_count=3)
    assert len(risks.format_warnings()) == 3


def test_version_with_no_new_images_has_no_warnings(dataset, ingestion_result):
    manifest = ingestion_result.manifest
    assert assess_leak_risks(manifest, manifest, dataset.cache).format_warnings() == []
