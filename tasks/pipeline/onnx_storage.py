"""Export a flow's winner to ONNX while it is gated and tested, and store the file.

A version works without the file, so no failure here fails the flow.
"""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import interleave_by_key
from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square, replace_if_unreadable
from plantmodels.inference.onnx_predictor import FORMAT_VERSION
from tasks.common.formatting import format_error, get_last_traceback_line
from tasks.pipeline.decorators import pipeline_task
from tasks.pipeline.registration import RegisteredCandidate
from tasks.pipeline.session import FlowSession
from tasks.registry.onnx_location import ONNX_ARTIFACT_PATH
from tasks.services.processes import terminate_children_on_exit

logger = logging.getLogger(__name__)

SCRIPT_MODULE = "tasks.registry.onnx_export_script"
CHECK_IMAGE_COUNT = 8
TIMEOUT_SECONDS = 300
OUTPUT_FILE_NAME = Path(ONNX_ARTIFACT_PATH).name
LOG_FILE_NAME = "export.log"


@contextmanager
def export_in_background(session: FlowSession, model: RegisteredCandidate) -> Iterator[None]:
    """Export `model` during the block, if `registry.onnx` is on, and store its file after it."""
    # The flow's directory is deleted even if the flow is killed.
    directory = session.state_store.directory / "onnx"
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        process = None
        with _log_failure(model.version):
            is_enabled = session.settings.registry.onnx and not session.manifest.overlay_name
            if is_enabled and not session.registry.has_onnx_file(model.version, FORMAT_VERSION):
                process = stack.enter_context(_start_export(session, model, directory))
                stack.callback(process.kill)
        yield
        if process:
            store_onnx_file(session, model.version, process, directory)


@pipeline_task
def store_onnx_file(
    session: FlowSession, version: str, process: subprocess.Popen[bytes], directory: Path
) -> None:
    """Wait for the export `process`, and store the file that it wrote to `directory`."""
    with _log_failure(version):
        exit_status = process.wait(TIMEOUT_SECONDS)
        if exit_status != 0:
            log = (directory / LOG_FILE_NAME).read_text(errors="replace")
            raise PlantlabError(get_last_traceback_line(f"exit status {exit_status}\n{log}"))
        session.registry.save_onnx_file(version, directory / OUTPUT_FILE_NAME, FORMAT_VERSION)


def _start_export(
    session: FlowSession, model: RegisteredCandidate, directory: Path
) -> subprocess.Popen[bytes]:
    # The run's own copy is recalibrated when a sweep continues, so it can differ from this one.
    model_directory = session.registry.download_model(model.version, directory / "model")
    images_path = directory / "images.npy"
    np.save(images_path, _decode_check_images(session, model.run.spec.config.training.decode_spec))
    arguments = [model_directory, images_path, directory / OUTPUT_FILE_NAME]
    with (directory / LOG_FILE_NAME).open("wb") as log_file, terminate_children_on_exit():
        return subprocess.Popen(
            [sys.executable, "-P", "-m", SCRIPT_MODULE, *arguments],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
        )


def _decode_check_images(session: FlowSession, decode_spec: DecodeSpec) -> list[np.ndarray]:
    """Return validation images of every domain, since each domain has its own calibration."""
    records = interleave_by_key(session.manifest.get_split("val"), lambda record: record.domain)
    files = map(session.dataset_store.read_image, records[:CHECK_IMAGE_COUNT])
    return [decode_square(replace_if_unreadable(data), decode_spec) for data in files]


@contextmanager
def _log_failure(version: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(
            "Version %s has no ONNX file, so `predict` uses torch: %s", version, format_error(error)
        )
