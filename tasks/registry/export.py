"""Exporting a registered version to ONNX. A file is written only if it agrees with PyTorch."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_empty_directory
from plantmodels.common.iterables import group_by
from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference import onnx_export
from plantmodels.inference.onnx_predictor import OnnxPredictor
from plantmodels.inference.predictions import STATUS_UNFAMILIAR, Predictions
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from tasks.common.console import stderr_console
from tasks.common.workspace import Workspace
from tasks.datasets.transactions import open_store
from tasks.registry.model_registry import ModelRegistry, open_registry
from tasks.storage.store_selection import open_pixel_cache

logger = logging.getLogger(__name__)

FLOAT32_FILENAME = "model.onnx"
INT8_FILENAME = "model-int8.onnx"
METADATA_FILENAME = "model.json"
MAX_PARITY_IMAGES_PER_DOMAIN = 1000
MAX_RANGE_IMAGES_PER_DOMAIN = 64  # for the activation ranges of static quantization
MAX_ACCURACY_DROP = 0.005
# EA-HFA's point selection is discontinuous, so rounding occasionally changes a prediction.
MIN_FLOAT32_AGREEMENT = 0.99
MIN_INT8_AGREEMENT = 0.95
# The threshold is one validation image's own score, so rounding alone can change that image's flag.
OOD_SCORE_TOLERANCE = 0.01


@dataclass(frozen=True)
class ParityCheck:
    """The agreement of an ONNX model with the PyTorch model."""

    image_count: int
    label_agreement: float
    ood_agreement: float  # on whether an image is out of distribution
    accuracy: float
    accuracy_drop: float  # the larger of the drops over all images and averaged over domains

    def is_acceptable(self, min_agreement: float) -> bool:
        """Return whether both agreements reach `min_agreement`, within `MAX_ACCURACY_DROP`."""
        agreement = min(self.label_agreement, self.ood_agreement)
        return agreement >= min_agreement and self.accuracy_drop <= MAX_ACCURACY_DROP + 1e-9

    def to_dict(self) -> dict[str, float]:
        """Serialize with the keys of an export's `model.json`."""
        return {
            "photos": self.image_count,
            "same_labels": self.label_agreement,
            "same_familiarity": self.ood_agreement,
            "accuracy": self.accuracy,
            "loss": self.accuracy_drop,
        }

    def __str__(self) -> str:
        return (
            f"{self.label_agreement:.1%} of {self.image_count} labels and {self.ood_agreement:.1%} "
            f"of unfamiliar flags as in PyTorch, {100 * max(0, self.accuracy_drop):.2f} points lost"
        )


class ExportedFile(NamedTuple):
    """An ONNX file that has passed the parity check."""

    path: Path
    kind: str  # stored in model.json
    parity: ParityCheck


class VersionExporter:
    """Writes the ONNX files of one version, and compares each with PyTorch on held-out images."""

    def __init__(self, workspace: Workspace, registry: ModelRegistry, version: str) -> None:
        self._name = registry.name
        self._version = version
        dataset_version = registry.get_version(version).tags["dataset_version"]
        self._manifest = open_store(workspace).load_manifest(dataset_version)
        self.model = registry.load_model(version, "cpu")
        self._cache = open_pixel_cache(workspace)
        records = [record for record in self._manifest.records if record.split in ("val", "gate")]
        self._parity_records = _sample_per_domain(records, MAX_PARITY_IMAGES_PER_DOMAIN)
        self._parity_images = self._cache.load_pixels(self._parity_records, self.model.decode_spec)
        self._expected = self.model.predict_batch(self._parity_images)

    def export_float32(self, directory: Path, dynamic_batch: bool = True) -> ExportedFile:
        """Write the float32 graph into `directory`. Raise `PlantlabError` if it fails the check."""
        path = directory / FLOAT32_FILENAME
        onnx_export.export_float32(self.model, path, dynamic_batch)
        parity = self._check_file(path)
        if not parity.is_acceptable(MIN_FLOAT32_AGREEMENT):
            raise PlantlabError(
                f"The ONNX model is not written: it has {parity}, and needs "
                f"{MIN_FLOAT32_AGREEMENT:.0%} agreement and at most {100 * MAX_ACCURACY_DROP:.2f} "
                "points lost; export another version with --model, or use this one through PyTorch."
            )
        return ExportedFile(path, "float32", parity)

    def export_int8(
        self, float32_path: Path, min_agreement: float, quantize_activations: bool = True
    ) -> ExportedFile | None:
        """Return the first quantization of `float32_path` that reaches `min_agreement`, if any."""
        path = float32_path.with_name(INT8_FILENAME)
        quantizers: dict[str, Callable[[Path, Path], None]] = {}
        # A few channels of a transformer's activations are too large for one int8 scale.
        if quantize_activations and not isinstance(self.model.network, TransformerEAHFA):
            quantizers["int8 weights and activations"] = self._quantize_statically
        quantizers["int8 weights"] = onnx_export.quantize_weights
        for kind, quantize in quantizers.items():
            quantize(float32_path, path)
            parity = self._check_file(path)
            if parity.is_acceptable(min_agreement):
                return ExportedFile(path, kind, parity)
            logger.info("A model with %s is not written: it has %s.", kind, parity)
        return None

    def create_metadata(self, exported_files: Sequence[ExportedFile]) -> dict[str, object]:
        """Return the content of the `model.json` that describes `exported_files`."""
        files = {
            file.path.name: {"kind": file.kind, **file.parity.to_dict()} for file in exported_files
        }
        metadata = onnx_export.create_export_metadata(self.model)
        return metadata | {"name": self._name, "version": self._version, "files": files}

    def _quantize_statically(self, input_path: Path, output_path: Path) -> None:
        records = _sample_per_domain(self._manifest.get_split("train"), MAX_RANGE_IMAGES_PER_DOMAIN)
        images = self._cache.load_pixels(records, self.model.decode_spec)
        onnx_export.quantize_weights_and_activations(input_path, output_path, images)

    def _check_file(self, path: Path) -> ParityCheck:
        actual = OnnxPredictor(path).predict_batch(self._parity_images)
        return check_parity(self._parity_records, actual, self._expected)


def export_version(
    workspace: Workspace, alias_or_version: str, output_directory: Path | None
) -> None:
    """Write the ONNX files and the metadata of `alias_or_version` to `output_directory`.

    The directory must be empty or absent, and defaults to `exports/version-N` in `workspace`.
    """
    registry = open_registry(workspace)
    version = registry.resolve_version(alias_or_version)
    output_directory = output_directory or workspace.root / "exports" / f"version-{version}"
    validate_empty_directory(output_directory)
    exporter = VersionExporter(workspace, registry, version)
    with tempfile.TemporaryDirectory() as temporary_directory, stderr_console.status("Exporting"):
        float32_file = exporter.export_float32(Path(temporary_directory))
        int8_file = exporter.export_int8(float32_file.path, MIN_INT8_AGREEMENT)
        exported_files = [float32_file] if int8_file is None else [float32_file, int8_file]
        _copy_files(exported_files, output_directory)
    metadata = exporter.create_metadata(exported_files)
    (output_directory / METADATA_FILENAME).write_text(json.dumps(metadata, indent=2) + "\n")


def check_parity(
    records: list[ImageRecord], actual: Predictions, expected: Predictions
) -> ParityCheck:
    """Compare an ONNX model's `actual` predictions on `records` with PyTorch's `expected` ones."""
    actual_result = EvaluationResult.from_predictions(records, actual)
    expected_result = EvaluationResult.from_predictions(records, expected)
    overall_drop = expected_result.metrics["accuracy"] - actual_result.metrics["accuracy"]
    domain_drop = _average_over_domains(expected_result) - _average_over_domains(actual_result)
    is_actual_ood = actual.statuses == STATUS_UNFAMILIAR
    is_expected_ood = expected.statuses == STATUS_UNFAMILIAR
    has_same_score = abs(actual.ood_scores - expected.ood_scores) <= OOD_SCORE_TOLERANCE
    has_same_diagnosis = [
        first.has_labels(second.labels) and first.severity == second.severity
        for first, second in zip(actual.diagnoses, expected.diagnoses, strict=True)
    ]
    return ParityCheck(
        image_count=len(records),
        label_agreement=float(np.mean(has_same_diagnosis)),
        ood_agreement=float(np.mean((is_actual_ood == is_expected_ood) | has_same_score)),
        accuracy=actual_result.metrics["accuracy"],
        accuracy_drop=max(overall_drop, domain_drop),
    )


def _average_over_domains(result: EvaluationResult) -> float:
    """Return the mean of the domains' accuracies."""
    accuracies = [domain_result.metrics["accuracy"] for domain_result in result.by_domain.values()]
    return float(np.mean(accuracies))


def _sample_per_domain(records: list[ImageRecord], max_count: int) -> list[ImageRecord]:
    """Return up to `max_count` records per domain. Hash order makes the first ones random."""
    records_by_domain = group_by(records, lambda record: record.domain)
    return [
        record
        for domain_records in records_by_domain.values()
        for record in domain_records[:max_count]
    ]


def _copy_files(exported_files: list[ExportedFile], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for file in exported_files:
        output_path = output_directory / file.path.name
        shutil.copy(file.path, output_path)
        megabytes = output_path.stat().st_size / 1e6
        logger.info("%s (%s, %.1f MB): %s.", output_path, file.kind, megabytes, file.parity)
