"""Behavior that depends on a process's first imports and on its initial environment."""

import os
import subprocess
import sys

from tests.support.training import requires_gpu


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_importing_the_cli_loads_no_heavy_library():
    result = run_python("import sys, plantlab.cli; print(*sys.modules)")

    loaded_modules = set(result.stdout.split())
    assert "plantlab.cli" in loaded_modules
    assert not loaded_modules & {"torch", "prefect", "ray", "mlflow"}


@requires_gpu
def test_hidden_gpu_is_an_infrastructure_error():
    code = "from plantmodels.common.gpus import acquire_gpu; acquire_gpu('node-a')"

    result = run_python(code, CUDA_VISIBLE_DEVICES="")

    assert "InfrastructureError: The GPU assigned to a worker on node-a" in result.stderr
    assert "cannot initialize CUDA" in result.stderr
