"""A study whose artifact store is the S3 remote, as on a cluster, with runs in this process."""

import uuid

import pytest

from tasks.pipeline import session
from tests.support.s3_server import BUCKET

OVERRIDES = ("sweep.seeds=[1]", "train.epochs=1", "train.passes=0.2", "train.image_size=32")


@pytest.fixture
def remote_prefix():
    return uuid.uuid4().hex


@pytest.fixture
def workspace(workspace_with_dataset, s3_client, remote_prefix, tmp_path, monkeypatch):
    open_executor = session.open_executor

    def open_local_executor(*arguments, **options):
        return open_executor(*arguments, **options | {"requires_ray": False})

    monkeypatch.setattr(session, "has_external_ray_cluster", lambda: True)
    monkeypatch.setattr(session, "open_executor", open_local_executor)
    workspace = workspace_with_dataset
    workspace.variables["XDG_CACHE_HOME"] = tmp_path
    workspace.update_params({"studies.leakage": {"network": "pltransformer"}})
    remote_url = f"s3://{BUCKET}/{remote_prefix}"
    workspace.run_subprocess("dvc", "remote", "add", "--default", "team", remote_url)
    return workspace


def test_study_caches_its_runs_in_the_remote(workspace, s3_client, remote_prefix):
    result = workspace.run("study", "leakage", *(f"--set={override}" for override in OVERRIDES))

    prefix = f"{remote_prefix}/plantlab/leaves/studies/"
    objects = s3_client.list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]
    file_names = [entry["Key"].rpartition("/")[2] for entry in objects]
    assert sorted(file_names) == sorted(["model.json", "run.json", "weights.safetensors"] * 2)
    assert "The report lacks" not in result.stderr
    assert (workspace.root / "study-results" / "leakage" / "tables" / "costs.csv").is_file()
