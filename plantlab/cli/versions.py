"""Commands that list, edit and check out dataset versions."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from plantlab.cli.data import load_data_config, log_version_summary
from plantlab.cli.options import EncodingOption, FileColumnOption, LabelColumnOption
from plantmodels.common.errors import PlantlabError
from tasks.common.console import write_csv
from tasks.common.workspace import Workspace

MODEL_REFERENCE_PREFIXES = ("champion", "previous", "edge", "best-", "model:")

VersionOption = Annotated[
    str | None,
    Option(
        "--version", metavar="ID", help="An id or its start, or a model's alias; else the latest."
    ),
]
ImagesArgument = Annotated[
    list[str] | None,
    Argument(metavar="[PHOTO]...", help="Files, or paths or hashes from `data list`."),
]
ClassOption = Annotated[str | None, Option("--class", metavar="NAME", help="Those of a class.")]
OriginOption = Annotated[
    str | None, Option("--origin", metavar="SOURCE", help="Those added from here.")
]
BatchOption = Annotated[
    str | None, Option("--batch", metavar="ID", help="Those that this version brought.")
]
RejectOption = Annotated[bool, Option("--reject", help="Those added with `data add --reject`.")]

app = Typer()


@app.command("list")
def list_images(
    version: VersionOption = None,
    list_rejected: Annotated[
        bool, Option("--set-aside", help="List the files that could not be used.")
    ] = False,
    reject: RejectOption = False,
) -> None:
    """Print a dataset version as CSV."""
    from tasks.datasets.editing import write_records_csv
    from tasks.datasets.transactions import open_store

    workspace = Workspace.find()
    store = open_store(workspace)
    if list_rejected:
        write_csv(sys.stdout, ("path", "reason", "origin"), store.list_rejected_files())
        return
    manifest = store.load_manifest(_resolve_version_id(workspace, version))
    records = manifest.reject_examples if reject else manifest.records
    records = sorted(records, key=lambda record: (record.origin, record.path))
    write_records_csv(sys.stdout, ((record.path, record) for record in records))


@app.command("versions")
def list_versions() -> None:
    """Print the history as CSV, oldest first."""
    from tasks.datasets.transactions import open_store

    rows = (
        [
            commit["id"],
            commit["created"],
            commit["photos"],
            len(commit["classes"]),
            commit.get("change", ""),
        ]
        for commit in open_store(Workspace.find()).read_history()
    )
    write_csv(sys.stdout, ("version", "created", "photos", "classes", "change"), rows)


@app.command("report")
def write_report(
    version: VersionOption = None,
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="By default data-report.html.")
    ] = None,
) -> None:
    """Audit a version on one HTML page, and log it to MLflow."""
    from tasks.datasets.transactions import load_existing_version, open_store

    workspace = Workspace.find()
    if output_path and output_path.is_dir():
        raise PlantlabError(f"{output_path} is a folder; give --out a file name.")
    # Audit the version's own splits, so drop the `+overlay` suffix of a model's dataset version.
    version_id = (_resolve_version_id(workspace, version) or "").partition("+")[0]
    manifest = load_existing_version(open_store(workspace), version_id)
    if not manifest.records:
        raise PlantlabError(
            f"Version {manifest.id} has no photos to report on; give another with --version."
        )

    from tasks.reporting.dataset_report import publish_dataset_report

    publish_dataset_report(workspace, manifest, output_path or workspace.root / "data-report.html")


@app.command("checkout")
def checkout_version(
    version: Annotated[str, Argument(help="An id or its start, or a model's alias.")],
    output_directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="Write its photos here instead.")
    ] = None,
) -> None:
    """Make an earlier version the latest, or write its photos into a folder."""
    from tasks.datasets import editing
    from tasks.datasets.transactions import load_existing_version, open_store

    workspace = Workspace.find()
    store = open_store(workspace)
    manifest = load_existing_version(store, _resolve_version_id(workspace, version))
    if output_directory:
        editing.export_version(store, manifest, output_directory)
    else:
        log_version_summary(editing.checkout_version(workspace, manifest))


@app.command("relabel")
def relabel_images(
    images: ImagesArgument = None,
    new_class: Annotated[
        str | None, Option("--to", metavar="CLASS", help="Their new class.")
    ] = None,
    new_domain: Annotated[
        str | None, Option("--domain", metavar="NAME", help="Their new domain.")
    ] = None,
    class_name: ClassOption = None,
    origin: OriginOption = None,
    batch: BatchOption = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="A sheet of photos and their new classes.")
    ] = None,
    label_column: LabelColumnOption = None,
    file_column: FileColumnOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Change photos' class or domain, as a new version."""
    from tasks.datasets import editing
    from tasks.datasets.locations import AnnotationOptions, open_annotation_files

    new_class = (new_class or "").strip()
    new_domain = (new_domain or "").strip()
    has_selection = bool(images or class_name or origin or batch)
    has_new_value = bool(new_class or new_domain)
    is_valid = not (has_selection or has_new_value) if labels else has_selection and has_new_value
    if not is_valid:
        raise PlantlabError(
            "Give photos, --class, --origin or --batch, with --to or --domain; "
            "or give --labels alone."
        )
    workspace = Workspace.find()
    data_config = load_data_config(workspace)
    options = AnnotationOptions(label_column, "none", file_column, encoding)
    annotation_file, _ = open_annotation_files(labels, None, options)
    selector = annotation_file or editing.RecordSelector(images or (), class_name, origin, batch)
    manifest = editing.relabel_images(workspace, selector, data_config, new_class, new_domain)
    log_version_summary(manifest)


@app.command("remove")
def remove_images(
    images: ImagesArgument = None,
    class_name: ClassOption = None,
    origin: OriginOption = None,
    batch: BatchOption = None,
    reject: RejectOption = False,
) -> None:
    """Take photos out, as a new version. Earlier versions keep them."""
    from tasks.datasets import editing

    if not (images or class_name or origin or batch or reject):
        raise PlantlabError("Give the photos to remove, or give --class, --origin or --batch.")
    selector = editing.RecordSelector(images or (), class_name, origin, batch, reject)
    log_version_summary(editing.remove_images(Workspace.find(), selector))


def _resolve_version_id(workspace: Workspace, reference: str | None) -> str | None:
    """Resolve a model alias or `model:N` to the dataset version that the model was trained on.

    Any other `reference` is returned unchanged.
    """
    if not reference or not reference.startswith(MODEL_REFERENCE_PREFIXES):
        return reference
    from tasks.registry.model_registry import open_registry

    registry = open_registry(workspace)
    model_version = registry.resolve_version(reference.removeprefix("model:"))
    return registry.get_version(model_version).tags["dataset_version"]
