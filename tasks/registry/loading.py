"""Load a registered model in the least time: its ONNX file, or its weights and torch at once."""

import logging
import multiprocessing
import re
import shutil
import signal
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.common.workspace import Workspace
from tasks.config.loader import allow_configured_networks, load_registry_config
from tasks.registry.onnx_location import find_embedded_onnx_file, uses_embedded_registry

if TYPE_CHECKING:
    from plantmodels.inference.onnx_predictor import OnnxPredictor
    from plantmodels.inference.trained_model import TrainedModel

logger = logging.getLogger(__name__)

CPU_INFO_PATH = Path("/proc/cpuinfo")


def has_accelerator() -> bool:
    """Return whether torch may have a GPU or native bf16 here, without importing it."""
    cpu_info = CPU_INFO_PATH.read_text() if CPU_INFO_PATH.exists() else ""
    return bool(shutil.which("nvidia-smi") or re.search(r"\b(avx512|amx)_bf16\b", cpu_info))


def load_stored_onnx(workspace: Workspace, alias_or_version: str) -> "OnnxPredictor | None":
    """Return the stored ONNX model, or None if it is absent, unusable or turned off."""
    if not load_registry_config(workspace.params_path).onnx:
        return None
    from plantmodels.inference.onnx_predictor import FORMAT_VERSION, OnnxPredictor

    with tempfile.TemporaryDirectory() as temporary_directory:
        if uses_embedded_registry():
            path = find_embedded_onnx_file(workspace, alias_or_version, FORMAT_VERSION)
        else:
            path = _download_onnx_file(
                workspace, alias_or_version, FORMAT_VERSION, Path(temporary_directory)
            )
        try:
            return OnnxPredictor(path) if path else None
        except Exception:  # ONNX Runtime's errors share no base class
            logger.warning("The ONNX file of '%s' does not load; using torch.", alias_or_version)
            return None


def load_registered_model(
    workspace: Workspace, alias_or_version: str
) -> tuple[str, "TrainedModel"]:
    """Return the version that `alias_or_version` names, and its model on the default device."""
    allow_configured_networks(workspace.params_path)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # A forked child can deadlock on a lock that another thread held.
        if threading.active_count() == 1:
            version = _download_while_importing(workspace, alias_or_version, directory)
        else:
            version = _download_model(workspace, alias_or_version, directory)

        from plantmodels.common.hardware import select_device
        from plantmodels.inference.trained_model import TrainedModel

        return version, TrainedModel.load(directory, select_device())


def _download_onnx_file(
    workspace: Workspace, alias_or_version: str, format_version: int, directory: Path
) -> Path | None:
    """Download the version's ONNX file to `directory`, and return its path if that succeeds."""
    from tasks.registry.model_registry import open_registry

    registry = open_registry(workspace)
    version = registry.resolve_version(alias_or_version)
    try:
        if registry.has_onnx_file(version, format_version):
            return registry.download_onnx_file(version, directory)
    except Exception as error:
        logger.warning(
            "The ONNX file of version %s is unavailable: %s", version, format_error(error)
        )
    return None


def _download_model(workspace: Workspace, alias_or_version: str, directory: Path) -> str:
    """Download the saved model to `directory`, and return its version."""
    from tasks.registry.model_registry import open_registry

    registry = open_registry(workspace)
    version = registry.resolve_version(alias_or_version)
    registry.download_model(version, directory)
    return version


def _download_while_importing(workspace: Workspace, alias_or_version: str, directory: Path) -> str:
    """Run `_download_model` in a forked process, while this process imports torch and timm."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    arguments = (workspace, alias_or_version, directory, sender)
    context.Process(target=_run_download_process, args=arguments, daemon=True).start()
    sender.close()

    import timm  # noqa: F401 (every network needs it)

    import plantmodels.inference.trained_model  # noqa: F401

    try:
        version, error_message = receiver.recv()
    except EOFError:
        raise PlantlabError(
            f"The process that downloads model '{alias_or_version}' was killed; run the command "
            "again."
        ) from None
    if not version:
        raise PlantlabError(error_message)
    return version


def _run_download_process(
    workspace: Workspace, alias_or_version: str, directory: Path, sender: Connection
) -> None:
    """Send `(version, "")` through `sender`, or `("", error_message)`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit on Ctrl-C without a traceback
    try:
        sender.send((_download_model(workspace, alias_or_version, directory), ""))
    except Exception as error:
        sender.send(("", format_error(error)))
