"""Compare predictions on the whole frame with tiled ones, on a workspace's held-out images.

    python -m benchmarks.framing WORKSPACE [--model DIRECTORY] [--composites] [--splits test]

It scores the images as they are. With `--composites` it scores mosaics of them instead, which
needs square images of one leaf each. The model is the champion, or a saved model's directory.
"""

import argparse
import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import entr, softmax

from plantmodels.data.decoding.tiles import TiledImage, decode_tiled_image
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.store import DatasetStore
from plantmodels.inference.predictions import STATUS_OK, Predictions
from plantmodels.inference.tiling import predict_tiled_images
from plantmodels.inference.trained_model import TrainedModel
from tasks.common.workspace import Workspace
from tasks.registry.loading import load_registered_model
from tasks.storage.store_selection import open_pixel_cache

HEALTHY_COUNT = 30  # the distinct healthy leaves in all mosaics
LEAF_SIZE = 256
ATTENTION_TEMPERATURE = 0.25


class Layout(NamedTuple):
    """A mosaic of one labelled leaf among healthy ones."""

    name: str
    column_count: int
    row_count: int
    is_diseased: bool
    image_count: int
    scale: int = 1  # above 1, the mosaic is enlarged and stored as a JPEG


LAYOUTS = (
    Layout("Diseased alone", 1, 1, True, 60),
    Layout("Diseased beside healthy", 2, 1, True, 60),
    Layout("Diseased above or below healthy", 1, 2, True, 60),
    Layout("Diseased in a 2 x 2 grid", 2, 2, True, 60),
    Layout("Healthy beside healthy", 2, 1, False, 30),
    Layout("Diseased beside healthy, 4096 x 2048", 2, 1, True, 30, scale=8),
    Layout("Healthy alone, 2048 x 2048", 1, 1, False, 15, scale=8),
)


class CountingBackend:
    """Counts the squares that it is asked for, and runs `model` once on each distinct one."""

    def __init__(self, model: TrainedModel) -> None:
        self.decode_spec = model.decode_spec
        self.healthy_classes = model.healthy_classes
        self.chunk_size = model.chunk_size
        self.pass_count = 0
        self._model = model
        self._predictions_by_hash: dict[bytes, Predictions] = {}

    def predict_batch(self, pixels: Sequence[np.ndarray]) -> Predictions:
        self.pass_count += len(pixels)
        hashes = [hashlib.sha256(square.tobytes()).digest() for square in pixels]
        for key, square in zip(hashes, pixels, strict=True):
            if key not in self._predictions_by_hash:
                self._predictions_by_hash[key] = self._model.predict_batch([square])
        return Predictions.concatenate([self._predictions_by_hash[key] for key in hashes])


def predict_frames(backend: CountingBackend, images: Sequence[TiledImage]) -> Predictions:
    return backend.predict_batch([image.frame for image in images])


def pool_by_entropy(backend: CountingBackend, images: Sequence[TiledImage]) -> Predictions:
    """Average each frame with its coarsest tiles, weighted by a softmax of negative entropy."""
    rows = []
    for image in images:
        views = backend.predict_batch([image.frame, *(image.grids[0] if image.grids else [])])
        entropies = entr(views.probabilities).sum(axis=1)
        weights = softmax(-entropies / ATTENTION_TEMPERATURE)[None]
        rows.append(
            Predictions(views.classes, weights @ views.probabilities, weights @ views.ood_scores)
        )
    return Predictions.concatenate(rows)


def create_mosaic(layout: Layout, leaves: Sequence[Image.Image]) -> bytes:
    mosaic = Image.new("RGB", (LEAF_SIZE * layout.column_count, LEAF_SIZE * layout.row_count))
    for index, leaf in enumerate(leaves):
        row, column = divmod(index, layout.column_count)
        mosaic.paste(leaf, (LEAF_SIZE * column, LEAF_SIZE * row))
    buffer = io.BytesIO()
    if layout.scale == 1:
        mosaic.save(buffer, "BMP")
    else:
        size = (layout.scale * mosaic.width, layout.scale * mosaic.height)
        mosaic.resize(size, Image.Resampling.BILINEAR).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def generate_mosaics(
    layout: Layout, store: DatasetStore, records: list[ImageRecord], healthy_classes: list[str]
) -> Iterator[tuple[bytes, str]]:
    """Yield each mosaic's file and label. The labelled leaf takes each position in turn."""

    def load_leaf(record: ImageRecord) -> Image.Image:
        return Image.open(io.BytesIO(store.read_image(record))).resize((LEAF_SIZE, LEAF_SIZE))

    records = sorted(records, key=lambda record: record.sha256, reverse=True)
    healthy = [record for record in records if record.label in healthy_classes][:HEALTHY_COUNT]
    diseased = [record for record in records if record.label not in healthy_classes]
    labelled = diseased if layout.is_diseased else healthy
    leaf_count = layout.column_count * layout.row_count
    for index, record in enumerate(labelled[: layout.image_count]):
        members = [healthy[(index + offset) % len(healthy)] for offset in range(1, leaf_count)]
        members.insert(index % leaf_count, record)
        yield create_mosaic(layout, [load_leaf(member) for member in members]), record.label


def print_rows(
    name: str, backend: CountingBackend, files: Iterator[tuple[bytes, str]], has_all_rules: bool
) -> None:
    images, labels = zip(
        *((decode_tiled_image(data, backend.decode_spec), label) for data, label in files),
        strict=True,
    )
    healthy_classes = backend.healthy_classes
    is_diseased = ~np.isin(labels, healthy_classes)

    def predict_without_healthy_classes(
        backend: CountingBackend, images: Sequence[TiledImage]
    ) -> Predictions:
        backend.healthy_classes = []
        predictions = predict_tiled_images(backend, images)
        backend.healthy_classes = healthy_classes
        return predictions

    rules = {"Frame": predict_frames, "Tiles": predict_tiled_images}
    if has_all_rules:
        rules["Tiles, no healthy class known"] = predict_without_healthy_classes
        rules["Entropy attention"] = pool_by_entropy
    for rule_name, predict in rules.items():
        backend.pass_count = 0
        predictions = predict(backend, images)
        is_correct = np.array(predictions.labels) == labels
        is_ok = predictions.statuses == STATUS_OK
        is_missed = is_diseased & np.isin(predictions.labels, healthy_classes)
        masks = (is_correct, is_ok & is_correct, is_ok & ~is_correct, is_missed, is_ok & is_missed)
        counts = " | ".join(str(mask.sum()) for mask in masks)
        passes = backend.pass_count / len(images)
        print(f"| {name} ({len(images)}) | {rule_name} | {counts} | {passes:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--model", type=Path, help="a saved model's directory")
    parser.add_argument("--composites", action="store_true")
    parser.add_argument("--splits", nargs="+", choices=("val", "gate", "test"), default=["test"])
    parser.add_argument("--all-rules", action="store_true", help="also score the other rules")
    options = parser.parse_args()
    workspace = Workspace(options.workspace.resolve())
    cache = open_pixel_cache(workspace)
    if options.model:
        model = TrainedModel.load(options.model)
    else:
        _, model = load_registered_model(workspace, "champion")
    if not model.healthy_classes:
        parser.error("the model has no healthy class; set data.healthy, and train again")
    backend = CountingBackend(model.attach_feature_cache(cache.feature_directory))
    records = [
        record for record in cache.store.load_manifest().records if record.split in options.splits
    ]
    print(
        "| Images | Rule | Correct | `ok`, correct | `ok`, wrong | Missed disease "
        "| `ok`, missed | Passes |"
    )
    if options.composites:
        for layout in LAYOUTS:
            mosaics = generate_mosaics(layout, cache.store, records, model.healthy_classes)
            print_rows(layout.name, backend, mosaics, options.all_rules)
    else:
        files = ((data, record.label) for record, data in cache.store.read_images(records))
        print_rows("As they are", backend, files, options.all_rules)


if __name__ == "__main__":
    main()
