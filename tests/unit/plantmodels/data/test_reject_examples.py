import json
import shutil

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data import edits
from plantmodels.data.export import REJECT_DIRECTORY, export_images
from plantmodels.data.ingestion import REJECT_EXAMPLE_REASON
from plantmodels.data.manifest import REMOVED
from plantmodels.data.merge import REJECT_CONFLICT_REASON, merge_manifests
from plantmodels.data.reject_examples import ingest_reject_examples
from plantmodels.data.sources import create_directory_source
from tests.support.dataset_builder import count_labels, read_directory, write_noise_images


@pytest.fixture
def base(dataset, tmp_path):
    return dataset.add_source(write_noise_images(tmp_path / "labeled", seed=0)).manifest


@pytest.fixture
def reject_directory(tmp_path):
    """Four images, two of them in a directory that is named like a class."""
    return write_noise_images(tmp_path / "other", seed=1, classes=("soil", "rust"))


def add_reject_examples(dataset, directory, **options):
    source = create_directory_source(directory)
    return ingest_reject_examples(source, dataset.cache, "lab", **options)


def read_index_format(dataset):
    return json.loads((dataset.store.directory / "index.json").read_text())["format"]


def test_reject_examples_make_a_version_with_the_same_labeled_images(
    dataset, base, reject_directory
):
    add_reject_examples(dataset, reject_directory)

    manifest = dataset.store.load_manifest()
    stored_files = {data for _, data in dataset.store.read_images(manifest.reject_examples)}
    assert stored_files == set(read_directory(reject_directory).values())
    assert manifest.all_records == base.all_records
    assert manifest.id != base.id
    assert dataset.store.load_manifest(base.id) == base
    assert dataset.store.list_added_hashes(since=base.id) == {}


def test_second_addition_creates_no_commit(dataset, base, reject_directory):
    add_reject_examples(dataset, reject_directory)
    expected_commits = dataset.store.read_commits()

    add_reject_examples(dataset, reject_directory)

    assert dataset.store.read_commits() == expected_commits


def test_format_rises_with_the_first_reject_example(dataset, base, reject_directory):
    assert read_index_format(dataset) == 3
    add_reject_examples(dataset, reject_directory)
    assert read_index_format(dataset) == 4


def test_reject_examples_survive_additions_edits_and_overlays(dataset, reject_directory, tmp_path):
    expected = add_reject_examples(dataset, reject_directory).manifest.reject_examples

    manifest = dataset.add_source(write_noise_images(tmp_path / "later", seed=2)).manifest
    manifest = dataset.apply_edit(edits.remove_images, manifest.records[:1])

    assert dataset.store.load_manifest().reject_examples == expected
    assert dataset.store.load_manifest(f"{manifest.id}+only-lab").reject_examples == expected


def test_labeled_image_keeps_its_label(dataset, base, reject_directory, tmp_path):
    shutil.copy(next(tmp_path.glob("labeled/rust/*")), reject_directory / "copy.png")

    result = add_reject_examples(dataset, reject_directory)

    assert list(result.rejected_files) == ["copy.png"]
    assert result.manifest.records == base.records
    assert len(result.manifest.reject_examples) == 4


def test_source_of_only_labeled_images_is_refused(dataset, base, tmp_path):
    with pytest.raises(PlantlabError, match="the dataset has it as healthy"):
        add_reject_examples(dataset, tmp_path / "labeled")
    assert len(dataset.store.read_commits()) == 1


def test_reject_example_gets_a_label_only_after_its_removal(dataset, base, reject_directory):
    examples = add_reject_examples(dataset, reject_directory).manifest.reject_examples

    result = dataset.add_source(reject_directory)
    assert set(result.rejected_files.values()) == {REJECT_EXAMPLE_REASON}
    assert result.manifest.records == base.records

    dataset.apply_edit(edits.remove_images, examples)
    assert count_labels(dataset.add_source(reject_directory).manifest)["soil"] == 2


def test_removed_labeled_image_can_become_a_reject_example(dataset, base, tmp_path):
    dataset.apply_edit(edits.remove_images, base.records[:1])

    manifest = add_reject_examples(dataset, tmp_path / "labeled").manifest

    assert manifest.reject_hashes == {base.records[0].sha256}
    assert edits.restore_version(manifest, base).id == base.id


def test_removed_reject_example_returns_only_when_restored(dataset, base, reject_directory):
    expected = add_reject_examples(dataset, reject_directory).manifest
    dataset.apply_edit(edits.remove_images, expected.reject_examples[:1])

    manifest = add_reject_examples(dataset, reject_directory).manifest
    assert manifest.reject_examples == expected.reject_examples[1:]
    manifest = add_reject_examples(dataset, reject_directory, restorable_reasons=[REMOVED]).manifest
    assert manifest == expected


def test_checkout_restores_the_reject_examples_of_a_version(dataset, base, reject_directory):
    with_examples = add_reject_examples(dataset, reject_directory).manifest

    assert dataset.apply_edit(edits.restore_version, base).id == base.id
    assert dataset.apply_edit(edits.restore_version, with_examples) == with_examples


@pytest.mark.parametrize("order", [1, -1])
def test_merge_combines_a_removal_and_an_addition(dataset, reject_directory, tmp_path, order):
    dataset.add_source(write_noise_images(tmp_path / "labeled", seed=0))
    base = add_reject_examples(dataset, reject_directory).manifest
    removed_record = base.reject_examples[0]
    first = edits.remove_images(base, [removed_record])
    second = add_reject_examples(dataset, write_noise_images(tmp_path / "more", seed=2)).manifest

    manifest, conflicts = merge_manifests(base, *[first, second][::order], dataset.cache)

    assert manifest.reject_hashes == second.reject_hashes - {removed_record.sha256}
    assert conflicts == []


def test_merge_prefers_a_label_and_reports_it(dataset, base, reject_directory):
    base_commits = dataset.store.read_commits()
    first = add_reject_examples(dataset, reject_directory).manifest
    dataset.store.write_index(base_commits)
    second = dataset.add_source(reject_directory).manifest

    manifest, conflicts = merge_manifests(base, first, second, dataset.cache)

    assert count_labels(manifest) == count_labels(second)
    assert manifest.reject_examples == []
    assert [conflict.reason for conflict in conflicts] == [REJECT_CONFLICT_REASON] * 4


def test_export_keeps_reject_examples_out_of_the_classes(dataset, base, reject_directory, tmp_path):
    manifest = add_reject_examples(dataset, reject_directory).manifest
    output_directory = tmp_path / "export"
    output_directory.mkdir()

    list(export_images(dataset.store, manifest, output_directory))

    assert len(create_directory_source(output_directory).files) == len(base.records)
    assert len(create_directory_source(output_directory / REJECT_DIRECTORY).files) == 4
