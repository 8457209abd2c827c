"""The outcome for each evaluated image, and its row in a CSV file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plantmodels.data.manifest import ImageRecord
from plantmodels.inference.predictions import LABEL_SEPARATOR, Predictions
from plantmodels.inference.streaming import ClassificationResult

# Why an image is not in a model's accuracy, in order of precedence. These are values of `left_out`.
UNREADABLE = "unreadable"
OVERLAP = "overlap"
NO_LABEL = "no label"
UNKNOWN_LABEL = "unknown label"
EXCLUSION_REASONS = (UNREADABLE, OVERLAP, NO_LABEL, UNKNOWN_LABEL)

RECORD_COLUMNS = ("path", "true_label", "domain", "group", "sha256")
PREDICTION_COLUMNS = ("predicted_label", "confidence", "status", "correct")
SPLIT_COLUMNS = (*RECORD_COLUMNS, *PREDICTION_COLUMNS, "origin")
MODEL_COLUMNS = (*PREDICTION_COLUMNS, "left_out", "overlap", "overlap_photo", "model_version")
PREDICTED_SEVERITY_COLUMN = "predicted_severity"
LESION_COLUMN = "lesion_average_precision"


class Table(NamedTuple):
    """The content of a CSV file. `rows` can be iterated once."""

    header: list[str]
    rows: Iterator[list[str]]


class Overlap(NamedTuple):
    """The evidence that a model has seen an image, or its leaf."""

    kind: str  # one of `OVERLAP_KINDS`
    training_record: ImageRecord


@dataclass(frozen=True)
class ModelIdentity:
    """What scoring needs to know of a model."""

    name: str  # the alias or version number that the user gave
    version: str
    classes: frozenset[str]  # by their current names
    is_overlap_checked: bool = True
    severity_grades: tuple[str, ...] = ()


@dataclass(slots=True)
class ImageResult:
    """One file of an evaluated source. Each mapping is keyed by the model's index."""

    record: ImageRecord  # its `label` is empty if the file has none
    is_unreadable: bool = False
    note: str = ""  # why the file is unreadable, or has no label of a known class
    predictions: dict[int, ClassificationResult] = field(default_factory=dict)
    overlaps: dict[int, Overlap] = field(default_factory=dict)
    lesion_scores: dict[int, float] = field(default_factory=dict)

    def get_exclusion_reason(self, model: ModelIdentity) -> str:
        """Return one of `EXCLUSION_REASONS`, or an empty string if `model` is scored on this image.

        An overlap with any model excludes the image for all, so that their scores are comparable.
        """
        if self.is_unreadable:
            return UNREADABLE
        if self.overlaps:
            return OVERLAP
        if not self.record.label:
            return NO_LABEL
        return "" if model.classes.issuperset(self.record.labels) else UNKNOWN_LABEL

    def is_correct(self, model_index: int) -> bool:
        """Return whether the model at `model_index` predicts exactly the image's labels."""
        return self.predictions[model_index].diagnosis.has_labels(self.record.labels)


def tabulate_split(records: Sequence[ImageRecord], predictions: Predictions) -> Table:
    """Return a row for each of `records`, which are a split of a dataset version."""
    has_severity = bool(predictions.severity_grades)

    def format_row(index: int) -> list[str]:
        record = records[index]
        prediction = ClassificationResult.from_predictions(
            predictions.select_rows(np.array([index]))
        )
        return [
            *_format_record_cells(record),
            *_format_prediction_cells(prediction, record.labels),
            record.origin,
            *[prediction.severity] * has_severity,
        ]

    header = [*SPLIT_COLUMNS, *[PREDICTED_SEVERITY_COLUMN] * has_severity]
    return _append_user_columns(Table(header, map(format_row, range(len(records)))), records)


def tabulate_source(
    results: Sequence[ImageResult], models: Sequence[ModelIdentity], has_masks: bool
) -> Table:
    """Return a row for each of `results`. Later models' columns have the suffixes `_2`, `_3`..."""
    has_severity = any(model.severity_grades for model in models)

    def format_row(result: ImageResult) -> list[str]:
        row = _format_record_cells(result.record)
        for model_index, model in enumerate(models):
            exclusion_reason = result.get_exclusion_reason(model)
            prediction = result.predictions.get(model_index)
            scored_labels = () if exclusion_reason else result.record.labels
            row += _format_prediction_cells(prediction, scored_labels)
            row += [exclusion_reason, *_format_overlap_cells(result.overlaps.get(model_index))]
            row.append(model.version)
            if has_masks:
                row.append(_format_fraction(result.lesion_scores.get(model_index, np.nan)))
            if has_severity:
                row.append(prediction.severity if prediction else "")
        return [*row, result.note]

    model_columns = [
        *MODEL_COLUMNS,
        *[LESION_COLUMN] * has_masks,
        *[PREDICTED_SEVERITY_COLUMN] * has_severity,
    ]
    suffixes = ["", *(f"_{number}" for number in range(2, len(models) + 1))]
    suffixed_columns = [column + suffix for suffix in suffixes for column in model_columns]
    table = Table([*RECORD_COLUMNS, *suffixed_columns, "note"], map(format_row, results))
    return _append_user_columns(table, [result.record for result in results])


def _append_user_columns(table: Table, records: Sequence[ImageRecord]) -> Table:
    """Add the columns of `records`, which have one row each. A name in use gets `user_` first."""
    names = sorted({name for record in records for name, _ in record.columns})
    header = [f"user_{name}" if name in table.header else name for name in names]
    rows = (
        [*row, *map(record.get_column, names)]
        for row, record in zip(table.rows, records, strict=True)
    )
    return Table([*table.header, *header], rows)


def _format_record_cells(record: ImageRecord) -> list[str]:
    labels = LABEL_SEPARATOR.join(record.labels)
    return [record.path, labels, record.domain, record.group, record.sha256]


def _format_prediction_cells(
    prediction: ClassificationResult | None, true_labels: Sequence[str]
) -> list[str]:
    """Return the `PREDICTION_COLUMNS`. `correct` is 1 or 0, and empty without `true_labels`."""
    if prediction is None:
        return [""] * len(PREDICTION_COLUMNS)
    diagnosis = prediction.diagnosis
    return [
        LABEL_SEPARATOR.join(diagnosis.labels),
        _format_fraction(prediction.confidence),
        prediction.status,
        str(int(diagnosis.has_labels(true_labels))) if true_labels else "",
    ]


def _format_overlap_cells(overlap: Overlap | None) -> list[str]:
    if overlap is None:
        return ["", ""]
    return [overlap.kind, f"{overlap.training_record.origin}/{overlap.training_record.path}"]


def _format_fraction(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.4f}"
