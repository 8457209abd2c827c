"""Commands that run, export and serve a registered model."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, tee
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option, Typer

from plantlab.cli.options import ModelOption
from plantlab.cli.output_paths import validate_output_paths
from plantlab.models import DEFAULT_MODEL, Model, Prediction, load_model, load_onnx_model
from plantmodels.common.errors import PlantlabError
from tasks.common.console import write_csv
from tasks.common.workspace import Workspace

if TYPE_CHECKING:
    import numpy as np

    from plantmodels.inference.trained_model import TrainedModel

logger = logging.getLogger(__name__)
app = Typer()

BOX_COLUMNS = ("left", "top", "right", "bottom")
# For more, a GPU or bf16 can repay the seconds that torch takes to import.
MAX_ONNX_FILE_COUNT_WITH_ACCELERATOR = 16

CellFormatter = Callable[[Prediction], object]


class _FileColumn(NamedTuple):
    """An optional CSV column, which names a file that is written for each image."""

    name: str
    write_file: Callable[[Path], Path]
    is_output_file: Callable[[Path], bool]


@app.command("predict")
def predict_labels(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Photos, or folders of them.")],
    model_name: ModelOption = DEFAULT_MODEL,
    explanation_directory: Annotated[
        Path | None, Option("--explain", metavar="DIR", help="Draw here where the model looked.")
    ] = None,
    lesion_map_directory: Annotated[
        Path | None,
        Option("--lesion-maps", metavar="DIR", help="Write here a grayscale PNG of the lesions."),
    ] = None,
    onnx_path: Annotated[
        Path | None,
        Option("--onnx", metavar="FILE", help="Use this file from `plantlab export`."),
    ] = None,
    boxes: Annotated[
        Path | None,
        Option(metavar="PATH", help="Diagnose each box that this file or folder gives the photos."),
    ] = None,
    include_probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
    embeddings_path: Annotated[
        Path | None,
        Option("--embeddings", metavar="FILE.npy", help="Write here a row for each CSV row."),
    ] = None,
) -> None:
    """Label photos, and print CSV."""
    for path in paths:
        if not path.exists():
            raise PlantlabError(f"{path} does not exist; give photos, or folders of them.")
    if onnx_path and (model_name != DEFAULT_MODEL or explanation_directory or embeddings_path):
        raise PlantlabError(
            "--onnx names the model, and gives only labels; leave out --model, --explain and "
            "--embeddings, or --onnx."
        )
    if boxes and (explanation_directory or lesion_map_directory):
        raise PlantlabError("--explain and --lesion-maps draw whole photos; omit them or --boxes.")
    if embeddings_path and embeddings_path.suffix != ".npy":
        raise PlantlabError(f"--embeddings writes a NumPy file; end {embeddings_path} in .npy.")
    validate_output_paths({"--embeddings": embeddings_path}, {})
    if onnx_path:
        model = load_onnx_model(onnx_path)
    else:
        needs_torch = explanation_directory or lesion_map_directory or embeddings_path
        model = load_model(model=model_name, prefer_onnx=not needs_torch and _is_onnx_faster(paths))
    file_columns = []
    if model.trained_model and explanation_directory:
        file_columns.append(_create_explanation_column(model.trained_model, explanation_directory))
    if lesion_map_directory:
        file_columns.append(_create_lesion_map_column(model.trained_model, lesion_map_directory))
    row_files, input_files = tee(_list_input_files(paths, file_columns))
    predictions = model.stream(
        paths if boxes else input_files,
        boxes=boxes,
        probabilities=include_probabilities,
        embeddings=bool(embeddings_path),
    )
    columns = _select_columns(model, bool(boxes), include_probabilities)
    if not _print_predictions(predictions, columns, row_files, file_columns, embeddings_path):
        raise PlantlabError("No photo could be read there; give photos, or folders of them.")


@app.command("serve")
def start_model_server(
    model: ModelOption = DEFAULT_MODEL,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    is_on_network: Annotated[
        bool, Option("--network", help="Let phones on this network in, by an address with a token.")
    ] = False,
) -> None:
    """Serve a page and an upload address, by default on 127.0.0.1, and follow the alias."""
    from tasks.registry.model_registry import open_registry
    from tasks.serving.app import serve_model

    serve_model(open_registry(Workspace.find()), model, port, is_on_network)


def _is_onnx_faster(paths: list[Path]) -> bool:
    from tasks.registry.loading import has_accelerator

    excess_files = islice(_list_input_files(paths, []), MAX_ONNX_FILE_COUNT_WITH_ACCELERATOR, None)
    return not (has_accelerator() and any(excess_files))


def _create_explanation_column(model: "TrainedModel", output_directory: Path) -> _FileColumn:
    from plantmodels.evaluation.explanations import ExplanationWriter

    writer = ExplanationWriter(model, output_directory)
    return _FileColumn("explanation", writer.write_explanation, writer.is_output_file)


def _create_lesion_map_column(model: "TrainedModel | None", output_directory: Path) -> _FileColumn:
    from plantmodels.evaluation.lesion_map_writer import LesionMapWriter

    if model is None or model.lesion_probe is None:
        logger.warning(
            "This model has no lesion probe, so the maps use color alone; for better ones, "
            "train a pretrained network, as `plantlab train` does, and leave out --onnx."
        )
    writer = LesionMapWriter(model, output_directory)
    return _FileColumn("lesion_map", writer.write_lesion_map, writer.is_output_file)


def _print_predictions(
    predictions: Iterator[Prediction],
    columns: dict[str, CellFormatter],
    files: Iterator[Path],
    file_columns: list[_FileColumn],
    embeddings_path: Path | None,
) -> int:
    """Stream a CSV row for each of `predictions`, and return the number of decoded images.

    `files` has the file of each, for `file_columns`.
    """
    from plantmodels.data.sources import format_path

    embeddings = []
    decoded_count = 0

    def generate_rows() -> Iterator[list[object]]:
        nonlocal decoded_count
        for prediction in predictions:
            file = next(files, None)
            decoded_count += not prediction.error
            if embeddings_path:
                embeddings.append(prediction.embedding)
            cells = [format_cell(prediction) for format_cell in columns.values()]
            for column in file_columns:
                cells.append(
                    format_path(column.write_file(file)) if file and not prediction.error else ""
                )
            yield cells

    write_csv(sys.stdout, [*columns, *(column.name for column in file_columns)], generate_rows())
    if embeddings_path and decoded_count:
        _save_embeddings(embeddings, embeddings_path)
    return decoded_count


def _select_columns(
    model: Model, has_boxes: bool, include_probabilities: bool
) -> dict[str, CellFormatter]:
    """Return the function that formats each CSV column, by its header."""
    from plantmodels.inference.predictions import LABEL_SEPARATOR

    def format_probability(class_name: str, prediction: Prediction) -> str:
        return f"{prediction.probabilities[class_name]:.6f}" if prediction.probabilities else ""

    def format_edge(index: int, prediction: Prediction) -> int | str:
        return prediction.box[index] if prediction.box else ""

    columns: dict[str, CellFormatter] = {
        "path": attrgetter("path"),
        "label": attrgetter("label"),
        "confidence": lambda prediction: "" if prediction.error else f"{prediction.confidence:.4f}",
        "status": attrgetter("status"),
        "error": attrgetter("error"),
    }
    if has_boxes:
        columns |= {name: partial(format_edge, index) for index, name in enumerate(BOX_COLUMNS)}
        columns["box_label"] = attrgetter("box_label")
    if model.backend.label_rule:
        columns["additional_labels"] = lambda row: LABEL_SEPARATOR.join(row.additional_labels)
    if model.backend.severity_grades:
        columns["severity"] = attrgetter("severity")
    if include_probabilities:
        for name in model.classes:
            columns[f"probability_{name}"] = partial(format_probability, name)
    return columns


def _save_embeddings(embeddings: list["np.ndarray | None"], path: Path) -> None:
    """Write a float32 matrix, in which the row of an unreadable image is NaN."""
    import numpy as np

    missing_row = next(np.full_like(row, np.nan) for row in embeddings if row is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.stack([missing_row if row is None else row for row in embeddings]))


def _list_input_files(paths: list[Path], file_columns: list[_FileColumn]) -> Iterator[Path]:
    """Yield the files at or under `paths`, except the outputs of `file_columns`."""
    from plantmodels.data.sources import walk_files

    for path in paths:
        for file in walk_files(path) if path.is_dir() else [path]:
            if not any(column.is_output_file(file) for column in file_columns):
                yield file
