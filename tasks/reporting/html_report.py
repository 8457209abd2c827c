"""Write a report: a self-contained HTML page, and its tables and figures as separate files."""

import io
import warnings
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from plantmodels.common.html import (
    encode_data_uri,
    encode_image_uri,
    render_template,
)
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.store import DatasetStore
from plantmodels.data.thumbnails import create_thumbnail
from plantmodels.evaluation.figures import plot_confusion_matrix
from plantmodels.inference.predictions import LABEL_SEPARATOR
from tasks.reporting import charts, measurement_tables, score_tables
from tasks.reporting.contents import Report, RunEvaluation, VariantSummary
from tasks.reporting.findings import create_effects_table
from tasks.reporting.table import Table

REPORT_FILE_NAME = "report.html"
MAX_DISPLAYED_ERRORS = 12
MAX_EXPANDED_VARIANTS = 3
MATPLOTLIB_STYLE: Any = {
    "text.parse_math": False,  # names may contain a dollar sign
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.fonttype": "none",  # text stays text, since a browser has glyphs for every script
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class TableBlock:
    """A table, with data URIs of its files by file name."""

    kind: ClassVar = "table"
    title: str
    table: Table
    downloads: dict[str, str]
    is_collapsed: bool = False


@dataclass(frozen=True)
class ImageBlock:
    """A figure or an image grid."""

    kind: ClassVar = "image"
    title: str
    note: str
    data_uri: str
    is_collapsed: bool = False


@dataclass(frozen=True)
class Misclassification:
    """A test image that a model got wrong."""

    record: ImageRecord
    predicted_label: str
    confidence: float
    thumbnail_uri: str


@dataclass(frozen=True)
class ErrorGalleryBlock:
    """Thumbnails of one run's most confident errors."""

    kind: ClassVar = "errors"
    title: str
    errors: list[Misclassification]
    is_collapsed: bool = False


Block = TableBlock | ImageBlock | ErrorGalleryBlock


class _AssetWriter:
    """Writes the files under `tables/` and `figures/`, and returns the blocks that embed them."""

    def __init__(self, output_directory: Path) -> None:
        self._tables_directory = output_directory / "tables"
        self._figures_directory = output_directory / "figures"
        self._tables_directory.mkdir(parents=True)
        self._figures_directory.mkdir()

    def write_table(self, table: Table) -> TableBlock:
        contents = {f"{table.name}.csv": table.to_csv(), f"{table.name}.tex": table.to_latex()}
        downloads = {}
        for file_name, text in contents.items():
            (self._tables_directory / file_name).write_text(text, "utf-8")
            downloads[file_name] = encode_data_uri(text.encode(), "text/plain")
        return TableBlock(table.title, table, downloads)

    def write_figure(self, name: str, title: str, figure: Figure, note: str) -> ImageBlock:
        figure.savefig(self._figures_directory / f"{name}.pdf")
        figure.set_layout_engine("none")  # the SVG reuses the layout computed for the PDF
        svg_buffer = io.BytesIO()
        figure.savefig(svg_buffer, format="svg")
        return ImageBlock(title, note, encode_data_uri(svg_buffer.getvalue(), "image/svg+xml"))

    def write_image(self, name: str, title: str, image: Image.Image, note: str) -> ImageBlock:
        image.save(self._figures_directory / f"{name}.jpg", quality=95, dpi=(300, 300))
        return ImageBlock(title, note, encode_image_uri(image))


def write_report(report: Report, store: DatasetStore, output_directory: Path) -> None:
    """Write `report.html`, `tables/` and `figures/`, none of which may exist yet."""
    writer = _AssetWriter(output_directory)
    variants = report.variants
    # Matplotlib warns about scripts that the PDF's font lacks. The page still displays them.
    with matplotlib.rc_context(MATPLOTLIB_STYLE), warnings.catch_warnings(action="ignore"):
        sections = {
            "Scores": _write_scores_section(variants, writer),
            "The search": _write_search_section(report, writer),
            "Training": _write_training_section(variants, writer),
            "Classes and mistakes": _write_errors_section(variants, store, writer),
            "What the models see": _write_visualization_section(variants, writer),
        }
    html = render_template(
        files(__package__) / REPORT_FILE_NAME,
        report=report,
        sections={title: blocks for title, blocks in sections.items() if blocks},
    )
    (output_directory / REPORT_FILE_NAME).write_text(html, "utf-8")


def _write_scores_section(variants: list[VariantSummary], writer: _AssetWriter) -> list[Block]:
    tables = [
        *score_tables.create_main_tables(variants),
        *measurement_tables.create_faithfulness_tables(variants),
        score_tables.create_averages_table(variants),
        measurement_tables.create_cost_table(variants),
    ]
    return [writer.write_table(table) for table in tables if table]


def _write_search_section(report: Report, writer: _AssetWriter) -> list[Block]:
    blocks: list[Block] = []
    note = "A point for each trial. The other hyperparameters vary too."
    for number, (network, trials) in enumerate(report.trials.items(), start=1):
        if effects := report.effects.get(network):
            table = create_effects_table(network, effects, f"effects-{number}")
            blocks.append(writer.write_table(table))
        figure = charts.plot_hyperparameter_effects(trials)
        if figure:
            title = f"Each setting of {network}"
            blocks.append(writer.write_figure(f"effects-{number}", title, figure, note))
        table = measurement_tables.create_trials_table(network, trials, f"trials-{number}")
        blocks.append(writer.write_table(table))
    return blocks


def _write_training_section(variants: list[VariantSummary], writer: _AssetWriter) -> list[Block]:
    figure = charts.plot_learning_curves(variants)
    return [
        writer.write_figure("curves", "Curves", figure, "A line for each run."),
        writer.write_table(score_tables.create_runs_table(variants)),
    ]


def _write_errors_section(
    variants: list[VariantSummary], store: DatasetStore, writer: _AssetWriter
) -> list[Block]:
    blocks: list[Block] = []
    for number, variant in enumerate(variants, start=1):
        table = score_tables.create_classes_table(variant, f"classes-{number}")
        table_block = writer.write_table(table)
        if number > 1 and len(variants) > MAX_EXPANDED_VARIANTS:
            blocks.append(replace(table_block, is_collapsed=True))
            continue
        best_result = variant.best_result
        run_name = best_result.run.spec.name
        if variant.has_folds:
            figure = plot_confusion_matrix(variant.pooled_tests[0], "")
            note = "All the folds."
        else:
            figure = plot_confusion_matrix(best_result.test, "")
            note = f"{run_name}, on test."
        title = f"{variant.name}: confusion matrix"
        errors = _select_confident_errors(best_result, store)
        blocks += [
            table_block,
            writer.write_figure(f"confusion-{number}", title, figure, note),
            ErrorGalleryBlock(f"The surest mistakes of {run_name}", errors),
        ]
    return blocks


def _select_confident_errors(result: RunEvaluation, store: DatasetStore) -> list[Misclassification]:
    """Return the most confident errors, at most one for each leaf and predicted label."""
    records = result.manifest.get_split("test")
    labels = [LABEL_SEPARATOR.join(labels) for labels, _ in result.predictions.diagnoses]
    confidences = result.predictions.confidences
    error_indices: dict[tuple[str, str], int] = {}
    for index in np.argsort(-confidences).tolist():
        record = records[index]
        if not result.test.is_correct[index]:
            leaf_id = record.leaf_ids[0] if record.leaf_ids else record.sha256
            error_indices.setdefault((leaf_id, labels[index]), index)

    errors = []
    for index in list(error_indices.values())[:MAX_DISPLAYED_ERRORS]:
        thumbnail_uri = encode_image_uri(create_thumbnail(store.read_image(records[index])))
        errors.append(
            Misclassification(records[index], labels[index], confidences[index], thumbnail_uri)
        )
    return errors


def _write_visualization_section(
    variants: list[VariantSummary], writer: _AssetWriter
) -> list[Block]:
    if not any(variant.visualization for variant in variants):
        return []
    note = (
        "Test photos, by what the classifier reads: in an ensemble, the frozen transformer's "
        "features. Distances between clusters mean little."
    )
    figure = charts.plot_embeddings(variants)
    blocks: list[Block] = [writer.write_figure("features", "t-SNE", figure, note)]
    for number, variant in enumerate(variants, start=1):
        visualization = variant.visualization
        if not visualization:
            continue
        captions = "; ".join(
            f"{position}, {label}"
            for position, label in enumerate(visualization.saliency_labels, start=1)
        )
        run_name = variant.best_result.run.spec.name
        block = writer.write_image(
            f"maps-{number}",
            f"Where {variant.name} looks",
            visualization.saliency_grid,
            f"{run_name}, on photos not picked for their maps: {captions}.",
        )
        blocks.append(replace(block, is_collapsed=number > MAX_EXPANDED_VARIANTS))
    return blocks
