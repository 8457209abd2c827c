"""Evaluate registered models on a source. The dataset and the registry are only read."""

import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.cache import PixelCache
from plantmodels.data.column_lookup import resolve_column_name
from plantmodels.data.config import DataConfig
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.sources import Source
from plantmodels.evaluation.evaluators import predict_records
from plantmodels.evaluation.image_results import (
    LESION_COLUMN,
    ImageResult,
    ModelIdentity,
    Overlap,
    Table,
    tabulate_source,
)
from plantmodels.evaluation.overlap import EXACT_COPY, SIMILAR_SHOT, assign_groups_and_overlaps
from plantmodels.evaluation.source_inference import SignatureFile, classify_source, mark_unreadable
from plantmodels.evaluation.source_scores import Scores, score_source
from plantmodels.inference.streaming import ClassificationResult
from plantmodels.inference.torch_predictor import TorchPredictor
from tasks.common.console import stderr_console
from tasks.common.workspace import Workspace
from tasks.datasets.additions import AddRequest
from tasks.datasets.ingester import MAX_DISPLAYED_REASONS
from tasks.datasets.locations import open_source
from tasks.datasets.summaries import summarize_rejections
from tasks.datasets.transactions import open_store
from tasks.evaluation.labels import create_class_policy, label_source, resolve_model_classes
from tasks.evaluation.lesions import attach_masks, score_lesion_maps
from tasks.evaluation.models import EvaluatedModel, load_evaluated_model
from tasks.registry.model_registry import open_registry
from tasks.storage.store_selection import open_pixel_cache

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

NUMERIC_COLUMN_PATTERN = re.compile(rf"(confidence|correct|{LESION_COLUMN})(_\d+)?")


@dataclass(frozen=True)
class SourceEvaluation:
    """The outcome for each file, and the scores over all of them."""

    models: list[ModelIdentity]
    results: list[ImageResult]
    scores: Scores

    @property
    def has_scores(self) -> bool:
        """Whether any image was scored, by its label or by its mask."""
        has_class_scores = any(
            model["overall"] or model["unknown"] for model in self.scores["models"]
        )
        return has_class_scores or any(result.lesion_scores for result in self.results)

    def to_table(self) -> Table:
        """Return the content of the CSV file, which has a row for each file."""
        return tabulate_source(self.results, self.models, self.scores["lesion_maps"] is not None)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the rows of `to_table`, with numbers and missing values parsed."""
        import pandas as pd

        header, rows = self.to_table()
        frame = pd.DataFrame(rows, columns=header)
        for name in filter(NUMERIC_COLUMN_PATTERN.fullmatch, header[: header.index("note")]):
            frame[name] = pd.to_numeric(frame[name])
        return frame


def evaluate_source(
    workspace: Workspace,
    request: AddRequest,
    config: DataConfig,
    model_names: Sequence[str],
    mask_location: str | None = None,
    columns: Sequence[str] = (),
) -> SourceEvaluation:
    """Score `model_names`, which are aliases or version numbers, on the images of `request`.

    With `mask_location`, lesion maps are scored too, and the images need no labels. The scores
    are also given by each of the user's `columns`.
    """
    cache = open_pixel_cache(workspace)
    models, policy = _load_models(workspace, cache, config, model_names)
    # Without an annotation file, `--encoding` is that of a zip file's member names.
    name_encoding = None if request.labels or request.groups else request.options.encoding

    with ExitStack() as stack:

        def open_location(location: str) -> Source:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(open_source(location, directory, name_encoding))

        source = open_location(request.source)
        masked_source = None
        if mask_location:
            masked_source = attach_masks(source, open_location(mask_location))
            source = masked_source.source
        else:
            source = request.expand_export(source, policy.manifest, policy.config)
        results = label_source(source, request, policy, require_labels=not masked_source)
        columns = _resolve_columns(columns, results)
        selected_results = []
        for result in results:
            if result.record.path not in source.files:
                mark_unreadable(result, result.note, len(models))
            elif result.record.label or masked_source:
                selected_results.append(result)

        show_status = stack.enter_context(stderr_console.status("Reading the photos")).update
        _classify_and_match(source, selected_results, models, cache, show_status)
        lesion_scores = None
        if masked_source:
            on_progress = partial(_show_progress, show_status, "Mapping")
            lesion_scores = score_lesion_maps(masked_source, results, models, on_progress)

    return _score_results(results, models, policy, columns, lesion_scores)


def evaluate_test_split(
    workspace: Workspace, config: DataConfig, model_names: Sequence[str], columns: Sequence[str]
) -> SourceEvaluation:
    """Score `model_names` on the test split of the latest dataset version, also by `columns`."""
    manifest = open_store(workspace).load_manifest()
    records = manifest.get_split("test")
    if not records:
        raise PlantlabError(
            "The dataset has no test photos; add some with `plantlab data add`, or give a SOURCE."
        )
    results = list(map(ImageResult, records))
    columns = _resolve_columns(columns, results)
    cache = open_pixel_cache(workspace)
    models, policy = _load_models(workspace, cache, config, model_names)
    for model_index, model in enumerate(models):
        cached_model = model.model.attach_feature_cache(cache.feature_directory)
        predictions = predict_records(cached_model, cache, records)
        # Under an overlay, or before a merge of groups, it may have been fitted on these leaves.
        fitted_records = model.training_data.records_by_hash
        fitted_hashes_by_group = {
            record.group: record.sha256
            for record in manifest.all_records
            if record.sha256 in fitted_records
        }
        for index, result in enumerate(results):
            row = predictions.select_rows(np.array([index]))
            result.predictions[model_index] = ClassificationResult.from_predictions(row)
            sha256 = result.record.sha256
            if sha256 in fitted_records:
                result.overlaps[model_index] = Overlap(EXACT_COPY, fitted_records[sha256])
            elif group_hash := fitted_hashes_by_group.get(result.record.group):
                result.overlaps[model_index] = Overlap(SIMILAR_SHOT, fitted_records[group_hash])
    return _score_results(results, models, policy, columns)


def _load_models(
    workspace: Workspace, cache: PixelCache, config: DataConfig, model_names: Sequence[str]
) -> tuple[list[EvaluatedModel], ClassPolicy]:
    """Return the models, and a policy that declares their classes."""
    registry = open_registry(workspace)
    models = [load_evaluated_model(registry, cache.store, name) for name in model_names]
    return models, create_class_policy(cache.store.load_manifest(), config, _list_classes(models))


def _list_classes(models: Sequence[EvaluatedModel]) -> list[str]:
    return sorted({name for model in models for name in model.model.classes})


def _resolve_columns(names: Sequence[str], results: Sequence[ImageResult]) -> list[str]:
    """Return the stored spelling of each of `names`. The scores always come by domain."""
    records = [result.record for result in results]
    return [resolve_column_name(name, records) for name in names if name.lower() != "domain"]


def _score_results(
    results: list[ImageResult],
    models: Sequence[EvaluatedModel],
    policy: ClassPolicy,
    columns: Sequence[str],
    lesion_scores: Scores | None = None,
) -> SourceEvaluation:
    current_names = resolve_model_classes(policy, _list_classes(models))
    _rename_predictions(results, current_names)
    identities = [model.get_identity(current_names) for model in models]
    _log_notes(results)
    scores = score_source(results, identities, columns) | {"lesion_maps": lesion_scores}
    return SourceEvaluation(identities, results, scores)


def _classify_and_match(
    source: Source,
    results: Sequence[ImageResult],
    models: Sequence[EvaluatedModel],
    cache: PixelCache,
    show_status: Callable[[str], None],
) -> None:
    """Set the predictions, group and overlaps of each of `results`."""
    training_signatures = _load_training_signatures(models, cache)
    with tempfile.TemporaryFile() as file:
        signature_file = SignatureFile(file)
        classify_source(
            source,
            results,
            [TorchPredictor(model.model) for model in models],
            signature_file,
            partial(_show_progress, show_status, "Classifying"),
        )
        show_status("Searching for near-duplicates")
        assign_groups_and_overlaps(
            [result for result in results if not result.is_unreadable],
            signature_file.load_signatures,
            [model.training_data for model in models],
            training_signatures,
        )


def _load_training_signatures(
    models: Sequence[EvaluatedModel], cache: PixelCache
) -> dict[str, np.ndarray]:
    """Return the memory-mapped signature of each image that one of `models` has seen, by hash."""
    records = {
        sha256: record
        for model in models
        for sha256, record in model.training_data.records_by_hash.items()
    }
    signatures = cache.load_features(list(records.values()), SIGNATURE_SPEC)
    return dict(zip(records, signatures, strict=True))


def _show_progress(
    show_status: Callable[[str], None], action: str, completed_count: int, total_count: int
) -> None:
    show_status(f"{action} photo {completed_count} of {total_count}")


def _rename_predictions(results: Sequence[ImageResult], current_names: Mapping[str, str]) -> None:
    for result in results:
        for index, prediction in result.predictions.items():
            if prediction.label:
                label, *others = dict.fromkeys(
                    current_names[name] for name in prediction.diagnosis.labels
                )
                result.predictions[index] = replace(
                    prediction, label=label, additional_labels=tuple(others)
                )


def _log_notes(results: Sequence[ImageResult]) -> None:
    """Log the most common notes, and the identical files that have different labels."""
    noted_results = (result for result in results if result.note)
    # Many unknown labels must not displace the unreadable files.
    for subset in group_by(noted_results, lambda result: result.is_unreadable).values():
        notes = {result.record.path: result.note for result in subset}
        for files, note in summarize_rejections(notes, MAX_DISPLAYED_REASONS):
            logger.warning("%s: %s.", files, note)

    records = [result.record for result in results if result.record.sha256 and result.record.label]
    conflicts = [
        copies
        for copies in group_by(records, lambda record: record.sha256).values()
        if len({record.label for record in copies}) > 1
    ]
    if conflicts:
        logger.warning(
            "%d photos occur under several labels, such as %s. Each file is scored by its own.",
            len(conflicts),
            " and ".join({record.label: record.path for record in conflicts[0]}.values()),
        )
