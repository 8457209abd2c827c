"""The command that writes a registered model for use outside plantlab."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from plantmodels.common.errors import PlantlabError
from plantmodels.common.threads import disable_default_onnx_thread_pool
from tasks.common.workspace import Workspace

app = Typer()


class ExportFormat(StrEnum):
    """The values of `--format`."""

    ONNX = "onnx"
    WEB = "web"


@app.command("export")
def export_model(
    output_directory: Annotated[
        Path | None,
        Argument(metavar="[DIR]", help="By default exports/version-N, or exports/web."),
    ] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="NAME",
            help="An alias or a version number. By default champion; for web, edge if it exists.",
        ),
    ] = None,
    export_format: Annotated[
        ExportFormat,
        Option("--format", help="ONNX files, or a page that diagnoses offline on a phone."),
    ] = ExportFormat.ONNX,
    tarball_path: Annotated[
        Path | None,
        Option(
            "--runtime",
            metavar="FILE",
            help="For web: the npm tarball of onnxruntime-web, instead of downloading it.",
        ),
    ] = None,
) -> None:
    """Write a model as ONNX files or as an offline web page, checked against PyTorch."""
    if tarball_path and export_format != ExportFormat.WEB:
        raise PlantlabError(
            f"--runtime {tarball_path} is only for a web export; add --format web, or leave it out."
        )
    disable_default_onnx_thread_pool()
    if export_format == ExportFormat.WEB:
        from tasks.serving.web.export import export_web_site

        export_web_site(Workspace.find(), model, output_directory, tarball_path)
    else:
        from tasks.registry.export import export_version
        from tasks.registry.model_registry import CHAMPION

        export_version(Workspace.find(), model or CHAMPION, output_directory)
