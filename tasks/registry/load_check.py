"""Verify, in a separate process without a GPU, that registered versions load through MLflow."""

import base64
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.registry import is_custom_network
from tasks.registry.model_registry import ModelRegistry

SCRIPT_PATH = Path(__file__).with_name("load_check_script.py")


class LoadCheckError(Exception):
    """The load-check process exited without a result."""


class LoadCheckProcess:
    """A process that imports MLflow, torch and timm, and then waits for one request.

    Entering the context starts it, so that those imports overlap the caller's work. Leaving the
    context kills it. It also exits when its standard input closes, so it never outlives the caller.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._start_process()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the process, if it is running."""
        self._resources.close()
        self._process = None

    def send_request(self, request: dict[str, Any]) -> Any:
        """Return the response to `request`, from a new process if this one has already exited."""
        process = self._process
        if process is None or process.poll() is not None:
            process = self._start_process()
        output, _ = process.communicate(json.dumps(request).encode())
        if process.returncode != 0:
            self._error_file.seek(0)
            error_lines = self._error_file.read().decode(errors="replace").strip().splitlines()
            if process.returncode < 0 or not error_lines:
                raise LoadCheckError(f"its process exited with status {process.returncode}")
            raise LoadCheckError(error_lines[-1])
        return json.loads(output.splitlines()[-1])

    def _start_process(self) -> subprocess.Popen[bytes]:
        self.close()
        # Nothing reads standard error until the request, so a pipe could fill and block.
        self._error_file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-P", str(SCRIPT_PATH)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._error_file,
        )
        self._process = self._resources.enter_context(process)
        self._resources.callback(process.kill)
        return process


def verify_model_loading(
    registry: ModelRegistry,
    samples_by_version: Mapping[str, Sequence[tuple[bytes, str]]],
    process: LoadCheckProcess | None = None,
) -> None:
    """Raise `PlantlabError` unless each version loads and predicts its samples' labels.

    A sample is an encoded image file and its expected label. Pass a `process` that was started
    earlier to avoid waiting for its imports.
    """
    networks = [
        registry.get_version(version).tags.get("network", "") for version in samples_by_version
    ]
    request = {
        "tracking_uri": registry.client.tracking_uri,
        "has_custom_network": any(map(is_custom_network, networks)),
        "images_by_model_uri": {
            f"models:/{registry.name}/{version}": [
                base64.b64encode(image).decode() for image, _ in samples
            ]
            for version, samples in samples_by_version.items()
        },
    }
    with closing(process or LoadCheckProcess()) as active_process:
        try:
            labels_by_model = active_process.send_request(request)
        except LoadCheckError as error:
            raise PlantlabError(
                f"Version {' or '.join(samples_by_version)} of {registry.name} does not load, "
                f"so no alias moved: {error}"
            ) from None

    for version, actual_labels in zip(samples_by_version, labels_by_model, strict=True):
        expected_labels = [label for _, label in samples_by_version[version]]
        if actual_labels != expected_labels:
            raise PlantlabError(
                f"Version {version} of {registry.name} predicts {actual_labels} once loaded, but "
                f"predicted {expected_labels} when it was evaluated, so no alias moved."
            )
