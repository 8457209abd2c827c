"""Which failures a retried task repeats."""

import errno
import os

import httpx
import pytest
import requests
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE, TEMPORARILY_UNAVAILABLE

from plantmodels.common.errors import (
    DISK_FULL_MESSAGE,
    InfrastructureError,
    OutageTimeoutError,
    PlantlabError,
)
from tasks.pipeline.decorators import is_transient_failure
from tasks.storage.dvc import DatasetPushError


@pytest.mark.parametrize(
    "error",
    [
        DatasetPushError("`dvc push` failed"),
        InfrastructureError("MLflow cannot be reached"),
        ConnectionResetError(),
        TimeoutError(),
        requests.ConnectionError(),
        requests.ReadTimeout(),
        httpx.ConnectError("refused"),
        MlflowException("unavailable", TEMPORARILY_UNAVAILABLE),
    ],
    ids=repr,
)
def test_outage_is_transient(error):
    assert is_transient_failure(error)


@pytest.mark.parametrize(
    "error",
    [
        PlantlabError("data.source is null"),
        InfrastructureError(DISK_FULL_MESSAGE),
        OutageTimeoutError("s3://bucket cannot be used"),
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        MlflowException("invalid name", INVALID_PARAMETER_VALUE),
        ValueError(),
    ],
    ids=repr,
)
def test_refusal_full_disk_and_programming_error_are_permanent(error):
    assert not is_transient_failure(error)
