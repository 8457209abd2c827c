from pathlib import Path

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.record_index import RecordIndex
from tests.support.dataset_builder import HEALTHY, create_annotation_file, filter_by_label


@pytest.fixture
def record_index(ingested_dataset):
    return RecordIndex(ingested_dataset.store.load_manifest().records)


def test_record_is_selected_by_path_hash_or_file(record_index, shared_image_directory):
    record = record_index.records[0]
    local_path = str(shared_image_directory / record.path)
    for reference in (record.path, record.path.upper(), record.sha256[:10], local_path):
        assert record_index.select_records([reference], None, None) == [record]


def test_ambiguous_file_name_is_refused(record_index):
    with pytest.raises(PlantlabError, match=r"'synthetic_0000\.jpg' could be 4 photos"):
        record_index.select_records(["synthetic_0000.jpg"], None, None)


def test_records_are_selected_by_class_spelling_and_origin(record_index, shared_image_directory):
    records = record_index.select_records([], "Synthetic Healthy", str(shared_image_directory))
    assert records == filter_by_label(record_index.records, HEALTHY)


def test_empty_selection_error_names_the_criteria(record_index):
    with pytest.raises(PlantlabError, match=f"'{HEALTHY}' and the origin '/elsewhere'"):
        record_index.select_records([], HEALTHY, "/elsewhere")


def test_hash_column_disambiguates_file_name(record_index):
    record = record_index.records[0]
    text = f"path,label,sha256\n{Path(record.path).name},rust,{record.sha256}\n"
    assert record_index.read_labels_and_columns(create_annotation_file(text))[0] == {
        record.sha256: "rust"
    }
