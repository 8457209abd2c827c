import os
import runpy
from unittest.mock import patch

import tasks
from tasks.common.environment import move_mlflow_credentials_to_variables


def test_importing_tasks_moves_credentials_out_of_the_tracking_uri():
    with patch.dict(os.environ, MLFLOW_TRACKING_URI="http://me:p%40ss@127.0.0.1:9/mlflow"):
        runpy.run_path(tasks.__file__, init_globals={"__path__": []})

        assert os.environ["MLFLOW_TRACKING_URI"] == "http://127.0.0.1:9/mlflow"
        assert os.environ["MLFLOW_TRACKING_USERNAME"] == "me"
        assert os.environ["MLFLOW_TRACKING_PASSWORD"] == "p@ss"


def test_credentials_of_two_different_servers_stay_in_their_uris(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://a:1@127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "http://b:2@127.0.0.1:10")
    expected_environment = dict(os.environ)

    move_mlflow_credentials_to_variables()

    assert dict(os.environ) == expected_environment
