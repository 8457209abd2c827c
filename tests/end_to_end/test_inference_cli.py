"""The inference commands that need their own process: two servers, and the forked model loader."""

import base64
from contextlib import suppress

import httpx
import pytest

from tests.support.inference import GOLDEN_DIRECTORY
from tests.support.prefect_server import find_free_port
from tests.support.process_utils import get_listening_addresses, get_process_tree

IMAGE_PATH = GOLDEN_DIRECTORY / "images" / "synthetic_yellow_patches.png"


@pytest.fixture(scope="module")
def workspace(workspace_factory):
    return workspace_factory.create_with_champion()


@pytest.fixture(scope="module")
def expected_row(workspace):
    (row,) = workspace.read_table("predict", IMAGE_PATH)
    return row


def assert_same_prediction(actual, expected):
    assert actual["label"] == expected["label"]
    assert actual["status"] == expected["status"]
    assert float(actual["confidence"]) == pytest.approx(float(expected["confidence"]), abs=1e-3)


def test_predict_loads_champion_in_new_process(workspace, expected_row):
    (row,) = workspace.run_subprocess("plantlab", "predict", IMAGE_PATH).parse_csv()
    assert_same_prediction(row, expected_row)


def test_plantlab_serves_champion_on_loopback_only(workspace, expected_row, fork_variables):
    with workspace.start_process("plantlab", "serve", "--port", "0", **fork_variables) as process:
        url = process.wait_for_log(r"http://\S+")[0]
        response = httpx.post(
            f"{url}/predict", content=IMAGE_PATH.read_bytes(), trust_env=False, timeout=60
        )
        addresses = get_listening_addresses(get_process_tree(process.pid))

    assert_same_prediction(response.json(), expected_row)
    assert addresses == {"127.0.0.1"}


def test_mlflow_serves_champion(workspace, expected_row, fork_variables):
    port = find_free_port()
    body = {"dataframe_records": [{"image": base64.b64encode(IMAGE_PATH.read_bytes()).decode()}]}
    command = ["mlflow", "models", "serve", "-m", f"models:/{workspace.model_name}@champion"]
    command += ["--env-manager", "local", "--port", port]
    variables = fork_variables | {"MLFLOW_TRACKING_URI": workspace.tracking_uri}

    with (
        workspace.start_process(*command, **variables) as process,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):

        def request_prediction():
            with suppress(httpx.TransportError):
                return client.post(f"http://127.0.0.1:{port}/invocations", json=body)

        (prediction,) = process.wait_until(request_prediction).json()["predictions"]

    assert_same_prediction(prediction, expected_row)
