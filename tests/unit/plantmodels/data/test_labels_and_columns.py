"""Additional labels and columns, from a source to the stored versions and their edits."""

import io
import json
from dataclasses import replace

import pytest

from plantmodels.data import edits
from plantmodels.data.config import DataConfig
from plantmodels.data.manifest import Manifest
from plantmodels.data.merge import merge_manifests
from tasks.datasets.editing import apply_label_file, write_records_csv
from tests.support.dataset_builder import create_annotation_file
from tests.support.sheets import create_noise_files, index_by_path

FILES = create_noise_files("a.png", "b.png", "c.png")
SHEET = "file,label,Farm ,severity\na.png,rust,Hill,1\nb.png,scab,hill ,2.0\nc.png,scab;rust,,3\n"


@pytest.fixture
def manifest(dataset):
    return dataset.add_files(FILES, labels=SHEET).manifest


def get_format(dataset):
    return json.loads((dataset.store.directory / "index.json").read_text())["format"]


def test_labels_and_columns_are_stored(dataset, manifest):
    records = index_by_path(dataset.store.load_manifest())
    assert records["c.png"].labels == ("scab", "rust")
    assert records["a.png"].get_column("farm") == records["b.png"].get_column("farm")
    assert records["b.png"].get_column("severity") == "2"
    assert records["c.png"].columns == (("severity", "3"),)
    assert dataset.store.load_manifest() == manifest
    assert get_format(dataset) == 5


def test_dataset_without_them_stays_in_format_3(dataset):
    dataset.add_files(FILES, labels="file,label,leaf\na.png,rust,1\nb.png,scab,2\n")
    assert get_format(dataset) == 3


def test_same_sheet_changes_nothing(dataset, manifest):
    dataset.add_files(FILES, labels=SHEET)
    assert len(dataset.store.read_commits()) == 1


def test_later_sheet_updates_columns_and_the_version_id(dataset, manifest):
    sheet = "file,label,season,severity\na.png,rust,2026,\nb.png,scab,,4\n"
    updated = dataset.add_files(FILES, labels=sheet).manifest
    records = index_by_path(updated)
    assert [name for name, _ in records["a.png"].columns] == ["farm", "season"]
    assert records["b.png"].get_column("severity") == "4"
    assert updated.id != manifest.id
    assert edits.restore_version(updated, manifest).id == manifest.id


def test_private_long_and_dropped_columns_are_not_stored(dataset):
    sheet = (
        f"file,label,GPS,link,essay,plot owner,origin\na.png,rust,1,https://x,{'x' * 201},Bo,KE\n"
    )
    [record] = dataset.add_files(
        FILES, labels=sheet, dropped_columns=["Plot owner"]
    ).manifest.records
    assert record.columns == (("user_origin", "KE"),)


@pytest.mark.parametrize(
    ("template", "names", "expected"),
    [
        ("farm={farm}/{label}", (), {"farm": "hill"}),
        ("{label}/farm={farm}", (), {"farm": "hill"}),
        ("export/{farm}/2026/{label}", ("farm", "season"), {"farm": "hill", "season": "2026"}),
        ("{farm}/2026/{label}", ("-", "season"), {"season": "2026"}),
        ("{label}/{farm}", ("class", "farm"), {"farm": "hill"}),
        ("train/{farm}/{label}", None, {"folder_1": "hill"}),
        ("export/{label}", (), {}),
    ],
)
def test_directory_levels_give_columns(dataset, template, names, expected):
    paths = [
        f"{template.format(farm=farm, label=label)}/{farm}-{label}.png"
        for farm in ("hill", "valley")
        for label in ("rust", "scab")
    ]
    config = DataConfig(class_folder="inner") if names is None else DataConfig(folder_columns=names)
    record = index_by_path(dataset.add_files(create_noise_files(*paths), config).manifest)[paths[0]]
    assert (record.label, dict(record.columns)) == ("rust", expected)


@pytest.mark.parametrize("label", ["Late blight", "late"])
def test_level_that_shares_a_word_with_the_class_is_a_column(dataset, label):
    paths = [f"late/hill/{label}/a.png", "early/vale/rust/b.png"]
    config = DataConfig(folder_columns=("season", "farm"))
    record = index_by_path(dataset.add_files(create_noise_files(*paths), config).manifest)[paths[0]]
    assert (record.label, dict(record.columns)) == (label, {"season": "late", "farm": "hill"})


def test_data_list_round_trips_and_escapes_formulas(dataset):
    sheet = "file,label,class_id,=x\na.png,rust,7,=1+1\nb.png,scab;rust,8,-2\nc.png,scab,9,\n"
    manifest = dataset.add_files(FILES, labels=sheet).manifest
    output = io.StringIO()
    write_records_csv(output, ((record.path, record) for record in manifest.records))
    text = output.getvalue()
    assert "'=1+1" in text
    assert apply_label_file(manifest, create_annotation_file(text), DataConfig()) == manifest
    edited_file = create_annotation_file(text.replace("scab;rust", "rust").replace("'-2", "5"))
    record = index_by_path(apply_label_file(manifest, edited_file, DataConfig()))["b.png"]
    assert (record.labels, record.get_column("=x")) == (("rust",), "5")


def rename_class(manifest, former_name, name):
    labels = {record.sha256: name for record in manifest.records if former_name in record.labels}
    return edits.relabel_images(
        manifest, labels, {}, is_class_rename=True, replaced_classes={former_name}
    )


def test_class_that_is_only_an_additional_label_can_be_renamed(dataset):
    dataset.add_files(FILES, labels="file,label\na.png,scab;rust\n")
    dataset.apply_edit(rename_class, "rust", "roya")
    sheet = "file,label\na.png,scab;rust\nb.png,rust\n"
    records = index_by_path(dataset.add_files(FILES, labels=sheet).manifest)
    assert [records[path].labels for path in ("a.png", "b.png")] == [("scab", "roya"), ("roya",)]


def test_joined_class_stays_until_it_is_relabeled(dataset):
    sheet = "file,label\na.png,rust\nb.png,scab\nc.png,{}\n"
    config = DataConfig(classes=("rust scab",))
    joined = dataset.add_files(FILES, config, labels=sheet.format("rust scab")).manifest
    assert dataset.add_files(FILES, labels=sheet.format("scab;rust")).manifest == joined

    upgraded = dataset.apply_edit(rename_class, "rust scab", "rust;scab")
    assert upgraded.classes == ["rust", "scab"]
    assert dataset.add_files(FILES, labels=sheet.format("rust scab")).manifest == upgraded


def test_merge_combines_a_rename_with_both_sides_columns(dataset, manifest):
    sha256 = index_by_path(manifest)["c.png"].sha256
    first = edits.update_columns(rename_class(manifest, "rust", "roya"), {sha256: {"plot": "7"}})
    second = edits.update_columns(manifest, {sha256: {"severity": "4"}})
    merged, conflicts = merge_manifests(manifest, first, second, dataset.cache)
    record = index_by_path(merged)["c.png"]
    assert (record.labels, conflicts) == (("scab", "roya"), [])
    assert dict(record.columns) == {"plot": "7", "severity": "4"}


def test_version_id_depends_on_additional_labels(manifest):
    records = [replace(record, additional_labels=()) for record in manifest.records]
    assert Manifest(records).id != manifest.id
