"""From lab to field images with no manual step: real images, and an inbox on a real S3 server."""

import shutil

import pytest

from tests.support.s3_server import BUCKET
from tests.support.waiting import wait_until

pytestmark = pytest.mark.accuracy

FIELD_NAMES_BY_CLASS = {
    "Tomato_Late_blight": "Tomato leaf late blight",
    "Tomato_Septoria_leaf_spot": "Tomato Septoria leaf spot",
    "Tomato__Tomato_YellowLeaf__Curl_Virus": "Tomato leaf yellow virus",
}
LAB_IMAGES_PER_CLASS = 100
SHORT_TRAINING_OPTIONS = (
    "--set=train.epochs=1",
    "--set=train.passes=5",
    "--set=train.image_size=96",
)


def copy_lab_images(source_directory, output_directory):
    for label in FIELD_NAMES_BY_CLASS:
        (output_directory / label).mkdir(parents=True)
        paths = sorted((source_directory / label).glob("*.JPG"))[:LAB_IMAGES_PER_CLASS]
        for index, path in enumerate(paths):
            shutil.copy(path, output_directory / label / f"{path.name[:8]}{index}.jpg")


def upload_field_images(source_directory, s3_client, prefix):
    for field_name in FIELD_NAMES_BY_CLASS.values():
        for path in (source_directory / field_name).iterdir():
            key = f"{prefix}/{field_name}/{path.name}"
            s3_client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())


@pytest.fixture(scope="module")
def workspace(workspace_factory, real_images_directory, s3_client):
    """A champion trained on lab images, then one poll of the field images."""
    workspace = workspace_factory.create_empty()
    workspace_factory.install_mlflow_schema(workspace.root)
    workspace.update_params(
        {
            "name": "field-retraining",
            "preset": "default",
            "registry.onnx": False,
            "retrain.inbox": f"s3://{BUCKET}/field-inbox",
            "retrain.min_photos": 300,
            "retrain.train": {"epochs": 1, "passes": 5},
        }
    )
    copy_lab_images(real_images_directory / "tomato-lab", workspace.root / "photos")
    workspace.run("train", "--preset=quick", *SHORT_TRAINING_OPTIONS)
    upload_field_images(real_images_directory / "plantdoc-field", s3_client, "field-inbox")
    workspace.run("retrain")
    return workspace


@pytest.fixture(scope="module")
def wait_for_event(workspace, prefect_server):
    """A function that returns the retraining flow's one event whose name has a given prefix."""
    (parent_run,) = workspace.search_runs("tags.stage = 'retrain'")
    flow_run_id = parent_run.data.tags["prefect_flow_run"]

    def wait_for_single_event(prefix):
        (event,) = wait_until(lambda: prefect_server.list_events(prefix, flow_run_id), 60)
        return event

    return wait_for_single_event


def test_challenger_becomes_the_champion(workspace, wait_for_event):
    event = wait_for_event("plantlab.gate.")

    assert event["event"] == "plantlab.gate.better", event["payload"]["reason"]
    assert workspace.get_aliases()["champion"] == 2


def test_challenger_is_accurate_in_both_domains(wait_for_event):
    changes = wait_for_event("plantlab.gate.")["payload"]["changes"]

    assert changes["domain field"]["challenger"] > 0.65
    assert changes["domain lab"]["challenger"] > 0.9


def test_field_images_are_reported_as_drift(wait_for_event):
    assert "have drifted" in wait_for_event("plantlab.retrain.promoted")["payload"]["drift"]


def test_field_class_names_map_to_the_existing_classes(workspace):
    labels = {row["label"] for row in workspace.read_table("data", "list")}

    assert labels == set(FIELD_NAMES_BY_CLASS)


def test_next_poll_does_not_ingest_the_bucket_again(workspace, workspace_factory):
    workspace_copy = workspace_factory.copy_workspace(workspace)

    workspace_copy.run("retrain")

    assert len(workspace_copy.read_table("data", "versions")) == 2
    assert len(workspace_copy.search_runs("tags.stage = 'retrain'")) == 1
