"""Export a registered version as a static site, in the precision that suits a phone."""

import logging
import tempfile
from pathlib import Path

from tasks.common.console import stderr_console
from tasks.common.workspace import Workspace
from tasks.registry.export import ExportedFile, VersionExporter
from tasks.registry.model_registry import CHAMPION, EDGE, ModelRegistry, open_registry
from tasks.serving.web.output_directory import validate_output_directory, write_files
from tasks.serving.web.runtime import WebRuntime, load_runtime
from tasks.serving.web.static_site import StaticSite, create_site

logger = logging.getLogger(__name__)

MAX_PHONE_DOWNLOAD_MB = 15
MIN_INT8_AGREEMENT = 0.99  # stricter than for model-int8.onnx, since a page's user has no choice


def export_web_site(
    workspace: Workspace,
    alias_or_version: str | None,
    output_directory: Path | None,
    tarball_path: Path | None,
) -> None:
    """Write the site of `alias_or_version`, by default the edge model or else the champion.

    `output_directory` defaults to `exports/web` in `workspace`, and may hold an earlier site.
    `tarball_path` is the runtime's npm package, which is otherwise downloaded.
    """
    registry = open_registry(workspace)
    alias_or_version = alias_or_version or (EDGE if EDGE in registry.get_aliases() else CHAMPION)
    version = registry.resolve_version(alias_or_version)
    output_directory = output_directory or workspace.root / "exports" / "web"
    validate_output_directory(output_directory)
    runtime = load_runtime(tarball_path)
    exporter = VersionExporter(workspace, registry, version)
    with tempfile.TemporaryDirectory() as temporary_directory, stderr_console.status("Exporting"):
        file, site = _select_site(exporter, Path(temporary_directory), runtime)
    write_files(output_directory, site.files)

    name = version if alias_or_version == version else f"{version} ({alias_or_version})"
    logger.info("%s has version %s with %s: %s.", output_directory, name, file.kind, file.parity)
    logger.info(
        "A phone downloads %.1f MB, once. Put the directory on a static host with HTTPS.",
        site.download_bytes / 1e6,
    )
    if exporter.model.calibration is None:
        logger.warning(
            "Version %s is not calibrated, and cannot tell an unfamiliar photo.", version
        )
    if not _fits_phone(site):
        logger.warning(
            "That is over %d MB, and such a model is slow on a phone; %s.",
            MAX_PHONE_DOWNLOAD_MB,
            _suggest_smaller_model(registry, version),
        )


def _select_site(
    exporter: VersionExporter, directory: Path, runtime: WebRuntime
) -> tuple[ExportedFile, StaticSite]:
    """Use float32, as `predict` does, unless it is too large and int8 weights agree with it."""
    file = exporter.export_float32(directory, dynamic_batch=False)
    site = create_site(file.path, exporter.create_metadata([file]), runtime)
    if _fits_phone(site):
        return file, site
    int8_file = exporter.export_int8(file.path, MIN_INT8_AGREEMENT, quantize_activations=False)
    if int8_file is None:
        return file, site
    return int8_file, create_site(int8_file.path, exporter.create_metadata([int8_file]), runtime)


def _fits_phone(site: StaticSite) -> bool:
    return site.download_bytes < MAX_PHONE_DOWNLOAD_MB * 1e6


def _suggest_smaller_model(registry: ModelRegistry, version: str) -> str:
    if registry.get_aliases().get(EDGE, version) != version:
        return f"export the distilled model with `--model {EDGE}`"
    return f"train a small one with `plantlab distill`, and export it with `--model {EDGE}`"
