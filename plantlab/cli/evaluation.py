"""The command that scores registered models on labeled images."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option, Typer

from plantlab.cli.data import load_data_config
from plantlab.cli.options import (
    BoxesOption,
    DomainOption,
    EncodingOption,
    FileColumnOption,
    GroupColumnOption,
    LabelColumnOption,
    LabelsOption,
)
from plantlab.cli.output_paths import validate_output_paths
from plantlab.evaluation import evaluate_model
from plantlab.models import DEFAULT_MODEL
from plantlab.workspaces import resolve_location
from plantmodels.common.errors import PlantlabError
from tasks.common.console import write_csv
from tasks.common.workspace import Workspace

if TYPE_CHECKING:
    from tasks.evaluation.runner import SourceEvaluation

app = Typer()


@app.command("evaluate")
def evaluate_models(
    source: Annotated[
        str | None,
        Argument(help="A folder, a zip or tar file, or an s3:// prefix; else the test split."),
    ] = None,
    labels: LabelsOption = None,
    boxes: BoxesOption = None,
    model_names: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help="An alias or a version number; the champion by default. Repeat it to compare.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--by", metavar="COLUMN", help="Also score by this column; may be repeated."),
    ] = None,
    masks: Annotated[
        str | None,
        Option(metavar="DIR", help="Score lesion maps against these masks, named like the photos."),
    ] = None,
    csv_path: Annotated[
        Path | None,
        Option("--out", metavar="FILE", help="Write the CSV here, and print only the scores."),
    ] = None,
    json_path: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write the scores here, as JSON.")
    ] = None,
    groups: Annotated[str | None, Option(metavar="FILE", help="A sheet of leaf ids.")] = None,
    domain: DomainOption = None,
    label_column: LabelColumnOption = None,
    group_column: GroupColumnOption = None,
    file_column: FileColumnOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Score models on labelled photos, without adding them.

    Prints a CSV row for each photo, and the scores on standard error.
    """
    from tasks.datasets.additions import AddRequest

    workspace = Workspace.find()
    location = resolve_location(source)
    configured_request = AddRequest.for_source(workspace, load_data_config(workspace), location)
    validate_output_paths(
        {"--out": csv_path, "--json": json_path},
        {
            "SOURCE": location,
            "--labels": resolve_location(labels) or configured_request.labels,
            "--groups": resolve_location(groups) or configured_request.groups,
            "--boxes": resolve_location(boxes),
            "--masks": resolve_location(masks),
        },
    )
    evaluation = evaluate_model(
        workspace,
        source,
        model=model_names or DEFAULT_MODEL,
        by=columns or (),
        labels=labels,
        boxes=boxes,
        groups=groups,
        masks=masks,
        domain=domain,
        label_column=label_column,
        group_column=group_column,
        file_column=file_column,
        encoding=encoding,
    )
    _write_outputs(evaluation, csv_path, json_path)
    if not evaluation.has_scores:
        raise PlantlabError(
            f"No photo in {source or 'the test split'} could be scored, as the columns left_out "
            "and note explain; give readable, labelled photos that the model was not trained on."
        )


def _write_outputs(
    evaluation: "SourceEvaluation", csv_path: Path | None, json_path: Path | None
) -> None:
    from tasks.evaluation.summary import print_summary

    header, rows = evaluation.to_table()
    if json_path:
        with _open_output_file(json_path) as file:
            json.dump(evaluation.scores, file, indent=2, ensure_ascii=False)
    if csv_path:
        with _open_output_file(csv_path) as file:
            write_csv(file, header, rows)
    else:
        write_csv(sys.stdout, header, rows)
        sys.stdout.flush()
    with redirect_stdout(sys.stdout if csv_path else sys.stderr):
        print_summary(evaluation.scores)


def _open_output_file(path: Path) -> TextIO:
    """Open `path` in place, not by a rename, since it may be a device such as /dev/null."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8", newline="")
