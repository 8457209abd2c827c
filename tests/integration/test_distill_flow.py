"""`plantlab distill` of a custom network, with unlabeled images in the review queue."""

import shutil
from pathlib import Path

import pytest

from plantmodels.data.store import DatasetStore
from plantmodels.evaluation.gate import evaluate_challenger
from tests.support.custom_networks import NETWORK_NAME, write_source_files
from tests.support.synthetic_uploads import HEALTHY, upload_images

UNLABELED_IMAGE_COUNT = 24
BATCH_SIZE = 16  # of the debug preset


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    workspace = workspace_factory.create_with_champion()
    upload_images(workspace, "", HEALTHY, UNLABELED_IMAGE_COUNT)
    workspace.run("retrain")
    write_source_files(workspace.root)
    # Only this command names the student, which later commands must still load.
    workspace.run("distill", f"--model={NETWORK_NAME}", "--set=train.passes=2")
    return workspace


def test_student_takes_only_the_edge_alias(workspace):
    assert workspace.get_aliases() == {"champion": 1, "best-pltransformer": 1, "edge": 2}


def test_student_records_its_teacher(workspace):
    version = workspace.get_model_version("edge")
    assert version.tags["distilled_from"] == "1"
    assert float(version.tags["test_accuracy"]) > 0.5


def test_student_of_a_small_dataset_trains_on_crops(workspace):
    run = workspace.mlflow_client.get_run(workspace.get_model_version("edge").run_id)
    assert float(run.data.params["zoom"]) == 2


def test_epoch_includes_the_unlabeled_images(workspace):
    images_per_epoch = {}
    for alias in ("champion", "edge"):
        run_id = workspace.get_model_version(alias).run_id
        run = workspace.mlflow_client.get_run(run_id)
        metrics = run.data.metrics
        images_per_epoch[alias] = (
            metrics["photos_seen"] / metrics["epoch"] / float(run.data.params["passes"])
        )
    assert images_per_epoch["edge"] >= images_per_epoch["champion"] + BATCH_SIZE


def test_promote_with_edge_keeps_the_champion(workspace, workspace_factory):
    workspace = workspace_factory.copy_workspace(workspace)
    workspace.run("promote", "1", "--edge")
    assert workspace.get_aliases() == {"champion": 1, "best-pltransformer": 1, "edge": 1}


def test_next_gate_leaves_out_the_images_that_the_student_has_seen(
    workspace, workspace_factory, monkeypatch
):
    workspace = workspace_factory.copy_workspace(workspace)
    source_directory = workspace.root.parent / "labeled"
    shutil.copytree(
        workspace.root / "inbox", source_directory / HEALTHY, ignore=shutil.ignore_patterns(".git")
    )
    workspace.run("data", "add", source_directory)
    compared_records = []

    def record_comparison(records, *arguments, **options):
        compared_records.extend(records)
        return evaluate_challenger(records, *arguments, **options)

    monkeypatch.setattr("tasks.pipeline.promotion.evaluate_challenger", record_comparison)
    workspace.run("distill", "--set=train.image_size=32", "--set=train.epochs=1")

    manifest = DatasetStore(workspace.root / "dataset-versions").load_manifest()
    labeled_names = {path.name for path in (source_directory / HEALTHY).iterdir()}
    gate_records = manifest.get_split("gate")
    expected = [record for record in gate_records if Path(record.path).name not in labeled_names]
    assert compared_records == expected != gate_records


def test_unknown_teacher_is_refused_by_name(workspace):
    assert "nobody" in workspace.run("distill", "--teacher=nobody", expect_failure=True).stderr


def test_train_stops_before_training_if_the_champion_may_not_be_imported(
    workspace, workspace_factory
):
    workspace = workspace_factory.copy_workspace(workspace)
    workspace.run("promote", "edge")
    (workspace.root / ".plantlab/allowed-networks.txt").unlink()
    expected_run_count = len(workspace.search_runs())

    result = workspace.run("train", "--model=pltransformer", expect_failure=True)

    assert f"add `{NETWORK_NAME}: {{}}` under `networks`" in result.stderr
    assert len(workspace.search_runs()) == expected_run_count
