"""`plantlab evaluate` in this process, with a champion in a real MLflow registry."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from plantmodels.data.synthetic import SYNTHETIC_CLASSES, draw_leaf
from plantmodels.evaluation.lesion_maps import compute_lesion_map
from tasks.common.workspace import Workspace
from tasks.registry.model_registry import open_registry

CLASSES = list(SYNTHETIC_CLASSES)
SHARED_COLUMNS = ("true_label", "domain", "predicted_label", "status", "correct")


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    """A workspace that the tests of this file only read."""
    return workspace_factory.create_with_champion()


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """Three new leaves of each of two classes."""
    root = tmp_path_factory.mktemp("source")
    generator = np.random.default_rng(99)
    for label in CLASSES[:2]:
        (root / label).mkdir()
        for name in "xyz":
            draw_leaf(label, generator).save(root / label / f"{label}_{name}.jpg")
    return root


def export_split(workspace, split, output_directory, max_count=None):
    """Write images of the dataset's `split` into class directories, and return their paths."""
    store = DatasetStore(workspace.root / "dataset-versions")
    paths = []
    for record, data in store.read_images(store.load_manifest().get_split(split)[:max_count]):
        paths.append(output_directory / record.path)
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(data)
    return paths


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def commit_records(workspace, edit_records):
    """Commit the result of `edit_records` as a dataset version, without DVC. Return its id."""
    store = DatasetStore(workspace.root / "dataset-versions")
    manifest = Manifest.from_records(edit_records(store.load_manifest().records))
    store.commit_manifest(manifest, "edit")
    return manifest.id


def register_copy(workspace, **tags):
    """Register the champion's files as version 2, with other `tags`."""
    champion = workspace.get_model_version("champion")
    workspace.mlflow_client.create_model_version(
        champion.name, champion.source, champion.run_id, tags=champion.tags | tags
    )


def test_rows_have_the_predictions_of_predict(workspace, source_directory):
    rows = workspace.read_table("evaluate", source_directory)
    expected_rows = workspace.read_table("predict", source_directory)

    assert [(row["predicted_label"], row["confidence"], row["status"]) for row in rows] == [
        (row["label"], row["confidence"], row["status"]) for row in expected_rows
    ]
    assert [row["left_out"] for row in rows] == [""] * 6


def test_workspace_is_unchanged(workspace, source_directory):
    workspace.run("models")  # points MLflow's records at this copy of the workspace
    expected_files = read_files(workspace.root)
    workspace.run("evaluate", source_directory)
    assert read_files(workspace.root) == expected_files


def test_test_split_reproduces_the_run_artifact(workspace, tmp_path):
    export_split(workspace, "test", tmp_path / "photos")
    run = workspace.mlflow_client.get_run(workspace.get_model_version("champion").run_id)

    rows = workspace.read_table("evaluate", tmp_path / "photos", "--json", tmp_path / "scores.json")

    artifact_path = workspace.mlflow_client.download_artifacts(
        run.info.run_id, "test/predictions.csv", str(tmp_path)
    )
    actual, expected = (
        {row["sha256"]: [row[column] for column in SHARED_COLUMNS] for row in table}
        for table in (rows, read_csv(artifact_path))
    )
    assert actual == expected
    [model] = json.loads((tmp_path / "scores.json").read_text())["models"]
    assert model["overall"]["accuracy"] == pytest.approx(run.data.metrics["test_accuracy"])


def test_each_file_of_an_archive_is_scored_or_has_a_reason(workspace, source_directory, tmp_path):
    root = shutil.copytree(source_directory, tmp_path / "photos")
    copy_path, flipped_path = export_split(workspace, "train", root, max_count=2)
    Image.open(flipped_path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(flipped_path)
    (root / CLASSES[0] / "broken.jpg").write_text("x")
    (root / "=potato").mkdir()
    Image.new("RGB", (64, 64), "blue").save(root / "=potato" / "blue.png")
    Image.new("RGB", (64, 64), "red").save(root / "loose.png")
    archive_path = shutil.make_archive(tmp_path / "photos", "gztar", root)

    rows = workspace.read_table("evaluate", archive_path)

    assert len(rows) == 11
    assert {row["path"]: (row["left_out"], row["overlap"]) for row in rows if row["left_out"]} == {
        copy_path.relative_to(root).as_posix(): ("overlap", "exact copy"),
        flipped_path.relative_to(root).as_posix(): ("overlap", "near-duplicate"),
        f"{CLASSES[0]}/broken.jpg": ("unreadable", ""),
        "'=potato/blue.png": ("unknown label", ""),
        "loose.png": ("no label", ""),
    }


def test_large_images_in_archive_are_predicted_as_by_predict(workspace, source_directory, tmp_path):
    directory = tmp_path / "photos" / CLASSES[0]
    directory.mkdir(parents=True)
    for path in source_directory.glob("*/*_x.jpg"):
        Image.open(path).resize((900, 450)).save(directory / path.name)
    archive_path = shutil.make_archive(tmp_path / "photos", "zip", directory.parent)

    rows = workspace.read_table("evaluate", archive_path, "--model=1", "--model=1")

    expected = sorted(row["confidence"] for row in workspace.read_table("predict", directory))
    assert sorted(row["confidence"] for row in rows) == expected
    assert sorted(row["confidence_2"] for row in rows) == expected


def test_label_file_gives_labels_and_domains(workspace, source_directory, tmp_path):
    lines = [f"{CLASSES[0]}_x;{CLASSES[1].upper()};field", f"{CLASSES[0]}_y;{CLASSES[0]};lab"]
    (tmp_path / "labels.csv").write_text("\n".join(["photo;diagnosis;domain", *lines]))

    rows = workspace.read_table("evaluate", source_directory, "--labels", tmp_path / "labels.csv")

    scored_rows = [(row["true_label"], row["domain"]) for row in rows if row["correct"]]
    assert scored_rows == [(CLASSES[1], "field"), (CLASSES[0], "lab")]


def test_renamed_class_keeps_its_score(workspace, workspace_with_champion, source_directory):
    expected_rows = workspace.read_table("evaluate", source_directory)

    def rename_class(records):
        return [
            replace(record, label="renamed", former_labels=(record.label,))
            if record.label == CLASSES[0]
            else record
            for record in records
        ]

    commit_records(workspace_with_champion, rename_class)

    rows = workspace_with_champion.read_table("evaluate", source_directory)

    assert "renamed" in {row["true_label"] for row in rows if row["correct"] == "1"}
    assert [row["correct"] for row in rows] == [row["correct"] for row in expected_rows]


def test_two_models_are_compared(workspace_with_champion, source_directory, tmp_path):
    register_copy(workspace_with_champion, dataset_version="0" * 12)
    outputs = ("--out", tmp_path / "rows.csv", "--json", tmp_path / "scores.json")

    workspace_with_champion.run(
        "evaluate", source_directory, "--model=champion", "--model=2", *outputs
    )

    rows = read_csv(tmp_path / "rows.csv")
    assert {(row["model_version"], row["model_version_2"]) for row in rows} == {("1", "2")}
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [model["overlap"]["checked"] for model in scores["models"]] == [True, False]
    assert scores["comparisons"][0]["overall"]["photos"] == 6


def test_overlap_includes_data_of_warm_start_ancestor(workspace_with_champion, tmp_path):
    export_split(workspace_with_champion, "train", tmp_path, max_count=1)
    dataset_version = commit_records(
        workspace_with_champion,
        lambda records: [record for record in records if record.split != "train"],
    )
    register_copy(workspace_with_champion, dataset_version=dataset_version, warm_from="1")

    result = workspace_with_champion.run("evaluate", tmp_path, "--model=2", expect_failure=True)

    assert [row["overlap"] for row in result.parse_csv()] == ["exact copy"]


def test_output_never_overwrites_label_file(workspace, source_directory, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text(f"file,label\n{CLASSES[0]}_x.jpg,{CLASSES[0]}\n")
    expected_text = path.read_text()
    workspace.run(
        "evaluate", source_directory, "--labels", path, "--out", path, expect_failure=True
    )
    assert path.read_text() == expected_text


@pytest.mark.parametrize("mask_directory_name", ["masks", "images"])
def test_masks_score_lesion_maps_without_labels(
    workspace, source_directory, tmp_path, mask_directory_name
):
    image_directory = tmp_path / "source" / "images"
    mask_directory = tmp_path / "source" / mask_directory_name
    shutil.copytree(source_directory / CLASSES[1], image_directory)
    mask_directory.mkdir(exist_ok=True)
    with workspace.activate():
        model = open_registry(Workspace.find()).load_model("1")
    paths = sorted(image_directory.iterdir())[:2]
    lesion_maps = np.stack([compute_lesion_map(model, path.read_bytes()) for path in paths])
    masks = np.random.default_rng(0).choice(np.uint8([0, 128, 255]), lesion_maps.shape)
    masks[lesion_maps < np.median(lesion_maps)] = 0
    for path, mask in zip(paths, masks, strict=True):
        Image.fromarray(mask).save(mask_directory / f"{path.stem}.png")

    rows = workspace.read_table(
        "evaluate", tmp_path / "source", "--masks", mask_directory, "--json", tmp_path / "out.json"
    )

    scores = json.loads((tmp_path / "out.json").read_text())["lesion_maps"]
    expected = average_precision_score(masks.ravel() == 255, lesion_maps.ravel())
    assert scores["models"][0]["average_precision"] == pytest.approx(expected)
    assert (len(rows), scores["scored"], scores["left_out"]["no mask"]) == (3, 2, 1)
