"""Score the lesion maps of models against the masks of `plantlab evaluate --masks`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from plantmodels.common.errors import PlantlabError
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.labels.masks import find_masks
from plantmodels.data.lesion_masks import MaskSet, match_masks
from plantmodels.data.scanning import ProgressCallback
from plantmodels.data.sources import Source, is_image_path
from plantmodels.evaluation.image_results import ImageResult
from plantmodels.evaluation.lesion_maps import compute_lesion_map
from plantmodels.evaluation.lesion_metrics import PixelAveragePrecision, compute_color_index_map
from plantmodels.evaluation.source_inference import read_result_files
from plantmodels.evaluation.source_scores import Scores
from tasks.evaluation.models import EvaluatedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskedSource:
    """A source without any mask files, and the masks of its images."""

    source: Source
    mask_set: MaskSet
    masks_by_image: dict[str, str]  # both are paths


def attach_masks(source: Source, mask_source: Source) -> MaskedSource:
    """Match the images of `source` with those of `mask_source`. Either may contain the other."""

    def list_addresses(files: Source) -> dict[str, str]:
        return {path: f"{files.origin}/{path}" for path in filter(is_image_path, files.files)}

    image_addresses = list_addresses(source)
    mask_addresses = list_addresses(mask_source)
    if set(image_addresses.values()) <= set(mask_addresses.values()):  # masks beside their images
        mask_paths = find_masks(mask_source)
        mask_addresses = {
            path: mask_addresses[path] for path in mask_addresses if path in mask_paths
        }
    excluded_addresses = set(mask_addresses.values())
    files = {
        path: reader
        for path, reader in source.files.items()
        if image_addresses.get(path) not in excluded_addresses
    }

    masks_by_image = match_masks(filter(is_image_path, files), mask_addresses)
    if not masks_by_image:
        raise PlantlabError(
            f"No mask in {mask_source.origin} matches a photo in {source.origin}; --masks needs "
            "images named like their photos, such as leaf.png or leaf_mask.png for leaf.jpg."
        )
    matched_masks = set(masks_by_image.values())
    unmatched_masks = [path for path in mask_addresses if path not in matched_masks]
    if unmatched_masks:
        logger.warning(
            "%d masks match no photo, or several, such as %s.",
            len(unmatched_masks),
            unmatched_masks[0],
        )
    mask_set = MaskSet.inspect_masks(
        mask_source, filter(matched_masks.__contains__, mask_addresses)
    )
    return MaskedSource(replace(source, files=files), mask_set, masks_by_image)


def score_lesion_maps(
    masked_source: MaskedSource,
    results: Sequence[ImageResult],
    models: Sequence[EvaluatedModel],
    on_progress: ProgressCallback,
) -> Scores:
    """Set the `lesion_scores` of `results`, and return the scores over all of them.

    An image that overlaps with training is left out, as it is from the accuracy.
    """
    masks_by_image = masked_source.masks_by_image
    masked_results = [result for result in results if result.record.path in masks_by_image]
    readable_results = [result for result in masked_results if not result.is_unreadable]
    selected_results = [result for result in readable_results if not result.overlaps]
    baseline_metric = PixelAveragePrecision()
    model_metrics = [PixelAveragePrecision() for _ in models]
    files = read_result_files(masked_source.source, selected_results, len(models))
    for completed_count, (result, data) in enumerate(files, 1):
        on_progress(completed_count, len(selected_results))
        if result.is_unreadable:
            continue
        try:
            baseline_map = compute_color_index_map(data)
            mask_path = masks_by_image[result.record.path]
            is_lesion = masked_source.mask_set.load_mask(mask_path, baseline_map.shape)
        except UnreadableImageError as error:
            result.note = "; ".join(filter(None, (result.note, f"its mask is not used: {error}")))
            continue
        baseline_metric.add_image(baseline_map, is_lesion)
        for index, (model, metric) in enumerate(zip(models, model_metrics, strict=True)):
            lesion_map = compute_lesion_map(model.model, data)
            result.lesion_scores[index] = metric.add_image(lesion_map, is_lesion)

    scored_count = baseline_metric.image_count
    overlap_count = len(readable_results) - len(selected_results)
    return {
        "scored": scored_count,
        "left_out": {
            "no mask": len(results) - len(masked_results),
            "overlap": overlap_count,
            "unusable photo or mask": len(masked_results) - overlap_count - scored_count,
        },
        "lesion_index": masked_source.mask_set.lesion_index or None,
        "lesion_fraction": baseline_metric.lesion_fraction if scored_count else None,
        "color_index": _serialize_metric(baseline_metric),
        "models": [
            {"version": model.version} | _serialize_metric(metric)
            for model, metric in zip(models, model_metrics, strict=True)
        ],
    }


def _serialize_metric(metric: PixelAveragePrecision) -> Scores:
    """Return both averages, which are None without a lesion pixel."""
    values = {"average_precision": metric.pooled, "photo_mean": metric.image_mean}
    return {name: None if math.isnan(value) else float(value) for name, value in values.items()}
