"""Commands that create a workspace and add images to its dataset."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from plantlab.cli.options import BoxesOption, EncodingOption, FileColumnOption, LabelColumnOption
from plantlab.workspaces import open_workspace
from tasks.common.console import write_csv
from tasks.common.workspace import Workspace

if TYPE_CHECKING:
    from plantmodels.data.config import DataConfig
    from plantmodels.data.manifest import Manifest

logger = logging.getLogger(__name__)
app = Typer()


def create_workspace(
    directory: Annotated[Path, Argument(metavar="[DIR]")] = Path(),
    new_dataset: Annotated[
        bool, Option("--new-dataset", help="In an existing workspace, start an empty dataset.")
    ] = False,
) -> None:
    """Make a workspace."""
    workspace = open_workspace(directory, create=True)
    if new_dataset:
        from tasks.datasets.transactions import start_new_dataset

        start_new_dataset(workspace)
    logger.info(
        "%s is a workspace; `plantlab sweep --data FOLDER` there starts a sweep.", workspace.root
    )


@app.command("add")
def add_source(
    source: Annotated[
        str | None,
        Argument(help="A folder, a zip or tar file, or an s3:// prefix; else data.source."),
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="A sheet with each photo's class.")
    ] = None,
    boxes: BoxesOption = None,
    groups: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A sheet of leaf ids. Alone, it applies to the dataset's photos."
        ),
    ] = None,
    domain: Annotated[
        str | None, Option(metavar="NAME", help="Where they were taken, such as field.")
    ] = None,
    label_column: LabelColumnOption = None,
    group_column: Annotated[
        str | None, Option(metavar="HEADER", help="The sheet's column of ids, or none.")
    ] = None,
    file_column: FileColumnOption = None,
    encoding: EncodingOption = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="NAME=VALUE", help="A value for every photo; may be repeated."),
    ] = None,
    folder_columns: Annotated[
        str | None,
        Option(metavar="NAMES", help="What the folders above the class are, as farm,season."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Keep these photos in test for good, as farm=hill."),
    ] = None,
    restore: Annotated[
        bool, Option("--restore", help="Bring back photos that `data remove` took out.")
    ] = False,
    accepted_classes: Annotated[
        list[str] | None,
        Option("--accept-class", metavar="NAME", help="Declare a new class; may be repeated."),
    ] = None,
    reject: Annotated[
        bool,
        Option("--reject", help="Add unlabelled examples of what to reject, such as other crops."),
    ] = False,
) -> None:
    """Add photos, as a new dataset version."""
    from plantlab.datasets import add_data
    from plantmodels.data.user_columns import parse_assignment

    manifest = add_data(
        Workspace.find(),
        source,
        labels=labels,
        boxes=boxes,
        groups=groups,
        domain=domain,
        label_column=label_column,
        group_column=group_column,
        file_column=file_column,
        encoding=encoding,
        columns=dict(parse_assignment(text, "--column") for text in columns or ()),
        folder_columns=folder_columns or (),
        hold_out=hold_out or (),
        accepted_classes=accepted_classes or (),
        restore=restore,
        reject=reject,
    )
    log_version_summary(manifest)


@app.command("accept")
def declare_classes(
    class_names: Annotated[list[str], Argument(metavar="CLASS...", help="See `data classes`.")],
) -> None:
    """Declare new classes, and add the photos that the review queue holds under them."""
    from plantlab.datasets import parse_class_names
    from tasks.datasets.review_requests import accept_classes

    workspace = Workspace.find()
    data_config = load_data_config(workspace)
    log_version_summary(accept_classes(workspace, data_config, parse_class_names(class_names)))


@app.command("classes")
def list_classes() -> None:
    """Print the classes, and the names that photos are held under, as CSV."""
    from tasks.datasets.review_requests import count_images_by_class

    workspace = Workspace.find()
    rows = count_images_by_class(workspace, load_data_config(workspace))
    write_csv(sys.stdout, ("name", "status", "photos"), rows)


@app.command("fetch")
def fetch_dataset(
    name: Annotated[str, Argument(help="plantvillage or plantdoc.")],
    crops: Annotated[
        list[str] | None, Option("--crop", metavar="NAME", help="Only this crop; may be repeated.")
    ] = None,
    paper: Annotated[
        str | None, Option(metavar="NAME", help="Only the classes of ea-hfa or pltransformer.")
    ] = None,
    mirror_url: Annotated[
        str | None, Option("--from", metavar="URL", help="A copy of the git repository.")
    ] = None,
) -> None:
    """Download a public set, and add it."""
    from tasks.datasets.public_datasets import fetch_public_dataset

    workspace = Workspace.find()
    data_config = load_data_config(workspace)
    if mirror_url and Path(mirror_url).exists():
        mirror_url = Path(mirror_url).resolve().as_uri()
    if paper:
        paper = paper.lower()
    manifest = fetch_public_dataset(
        workspace, data_config, name.lower(), crops or (), paper, mirror_url
    )
    log_version_summary(manifest)


@app.command("synthesize")
def synthesize_images(
    output_directory: Annotated[Path, Argument(metavar="folder")],
    images_per_class: Annotated[int, Option("--per-class", min=1, help="Photos a class.")] = 120,
) -> None:
    """Draw synthetic leaves into a folder, to try the pipeline on."""
    from plantmodels.data.synthetic import SYNTHETIC_CLASSES, write_synthetic_dataset

    write_synthetic_dataset(output_directory, images_per_class)
    image_count = images_per_class * len(SYNTHETIC_CLASSES)
    logger.info(
        "Drew %d synthetic leaves in %s. They are not real photos.", image_count, output_directory
    )


def load_data_config(workspace: Workspace) -> "DataConfig":
    """Return the `data` section of the workspace's settings."""
    from tasks.config.loader import load_settings_without_code

    return load_settings_without_code(workspace.params_path).data


def log_version_summary(manifest: "Manifest") -> None:
    """Log the id and the size of the dataset version that a command produced."""
    from tasks.datasets.summaries import format_version_summary

    logger.info("%s", format_version_summary(manifest))
