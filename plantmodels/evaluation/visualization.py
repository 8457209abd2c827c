"""A model's figures for the report: a t-SNE projection of its features, and saliency maps."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import ImageRecord, Manifest
from plantmodels.evaluation.explanations import draw_comparison_grid
from plantmodels.inference.trained_model import TrainedModel

MAX_TSNE_IMAGES = 300
MIN_TSNE_POINTS = 4  # distinct feature vectors
MAX_PERPLEXITY = 30
MAX_SALIENCY_IMAGES = 4


@dataclass(frozen=True)
class ModelVisualization:
    """The data of one model's figures."""

    labels: list[str]  # the true class of each row of `tsne_points`
    tsne_points: np.ndarray  # (N, 2)
    saliency_grid: Image.Image
    saliency_labels: list[str]  # the true class of each image in `saliency_grid`


def visualize_model(
    model: TrainedModel, cache: PixelCache, manifest: Manifest
) -> ModelVisualization:
    """Visualize `model` on test images. They are taken in hash order, so none is cherry-picked."""
    records = manifest.get_split("test")[:MAX_TSNE_IMAGES]
    features = _extract_features(model, cache.load_pixels(records, model.decode_spec))
    saliency_records = _select_one_per_class(records)[:MAX_SALIENCY_IMAGES]
    encoded_images = [cache.store.read_image(record) for record in saliency_records]
    return ModelVisualization(
        labels=[record.label for record in records],
        tsne_points=_project_with_tsne(features),
        saliency_grid=draw_comparison_grid(model, encoded_images),
        saliency_labels=[record.label for record in saliency_records],
    )


def _select_one_per_class(records: list[ImageRecord]) -> list[ImageRecord]:
    """Return one record per class. Healthy classes go last, since they have no lesion to locate."""
    record_by_label = {record.label: record for record in records}
    return sorted(record_by_label.values(), key=lambda record: "healthy" in record.label.lower())


def _extract_features(model: TrainedModel, pixels: list[np.ndarray]) -> np.ndarray:
    """Return the inputs of the last linear classifier, or the logits if the network has none."""
    classifiers = [
        module
        for module in model.network.modules()
        if isinstance(module, nn.Linear) and module.out_features == len(model.classes)
    ]
    classifier = classifiers[-1] if classifiers else nn.Identity()
    classifier_inputs: list[Tensor] = []

    def record_input(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        classifier_inputs.append(inputs[0])

    def compute_features(batch: Tensor) -> tuple[Tensor]:
        logits = model.run_network(batch).logits
        return (classifier_inputs.pop().flatten(1) if classifier_inputs else logits,)

    with classifier.register_forward_pre_hook(record_input):
        (features,) = model.map_batches(compute_features, pixels)
    return torch.nan_to_num(features).numpy()


def _project_with_tsne(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # takes a second to import, and only workers need it

    if len(np.unique(features, axis=0)) < MIN_TSNE_POINTS:
        return np.zeros((len(features), 2))
    perplexity = min(MAX_PERPLEXITY, len(features) / 4)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(features)
