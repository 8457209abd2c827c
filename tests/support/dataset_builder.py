"""A dataset store with no workspace or DVC, and synthetic sources to ingest into it."""

import io
from collections import Counter
from functools import partial
from string import ascii_lowercase

import numpy as np
from PIL import Image, ImageOps

from plantmodels.data.cache import PixelCache
from plantmodels.data.config import DataConfig, SplitConfig
from plantmodels.data.ingestion import ingest_images
from plantmodels.data.labels.annotation_files import AnnotationFile
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.declarations import ClassPolicy
from plantmodels.data.labels.exports import expand_export
from plantmodels.data.sources import Source, create_directory_source
from plantmodels.data.store import DatasetStore
from plantmodels.data.synthetic import draw_leaf

HEALTHY = "synthetic_healthy"
SPOTS = "synthetic_brown_spots"
POWDER = "synthetic_white_powder"
# Transforms whose result is a duplicate of the input.
COPY_TRANSFORMS = {
    "resized": lambda image: image.resize((90, 90)),
    "stretched": lambda image: image.resize((320, 180)).transpose(Image.Transpose.TRANSVERSE),
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.rotate(17, Image.Resampling.BILINEAR),
    "expanded": lambda image: ImageOps.flip(image).rotate(130, expand=True, fillcolor="white"),
    "cropped": lambda image: image.crop((16, 8, 124, 116)),
}


class DatasetBuilder:
    """Ingests sources into a store in `directory`, and commits edits to it."""

    def __init__(self, directory):
        (directory / "cache").mkdir(parents=True, exist_ok=True)
        self.store = DatasetStore(directory / "dataset")
        self.cache = PixelCache(self.store, directory / "cache")

    def add_source(self, source, settings=None, labels=None, groups=None, **options):
        """Ingest a `Source` or a directory. `labels` and `groups` are the text of CSV files."""
        if not isinstance(source, Source):
            source = create_directory_source(source)
        settings = settings or DataConfig()
        if not labels:
            source = expand_export(source, ClassPolicy(self.store.load_manifest(), settings))
        annotation_files = [text and create_annotation_file(text) for text in (labels, groups)]
        annotations = collect_annotations(
            source, self.store.load_manifest(), settings, *annotation_files, declare_all=True
        )
        return ingest_images(source, annotations, self.cache, settings.split, **options)

    def add_files(self, files, settings=None, origin="memory", **options):
        """Ingest `files`, which has the contents of each path."""
        readers = {path: partial(bytes, data) for path, data in files.items()}
        return self.add_source(Source(origin, readers), settings, **options)

    def apply_edit(self, edit, *arguments, **options):
        """Commit and return the result of `edit` on the latest manifest."""
        manifest = edit(self.store.load_manifest(), *arguments, **options)
        self.store.commit_manifest(manifest, edit.__name__)
        return manifest

    def open_image(self, record):
        return Image.open(io.BytesIO(self.store.read_image(record)))


def create_annotation_file(text):
    return AnnotationFile("sheet.csv", text.encode())


def draw_leaves(count, seed, label=SPOTS):
    rng = np.random.default_rng(seed)
    return [draw_leaf(label, rng) for _ in range(count)]


def write_noise_images(directory, seed, count_per_class=2, classes=("healthy", "rust", "mildew")):
    """Write `<class>/<directory name>-<class>-<letter>.png` files, and return `directory`."""
    rng = np.random.default_rng(seed)
    for label in classes:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for letter in ascii_lowercase[:count_per_class]:
            pixels = rng.integers(0, 256, (12, 12, 3), dtype=np.uint8)
            path = directory / label / f"{directory.name}-{label}-{letter}.png"
            Image.fromarray(pixels).resize((48, 48)).save(path)
    return directory


def encode_jpeg(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75, **options)
    return buffer.getvalue()


def filter_by_label(records, label):
    return [record for record in records if record.label == label]


def count_labels(manifest):
    return Counter(record.label for record in manifest.records)


def read_directory(directory):
    """Return the contents of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def compute_max_fraction_error(records):
    """Return the largest distance of a split's fraction of a class from its default."""
    class_sizes = Counter(record.label for record in records)
    split_sizes = Counter((record.label, record.split) for record in records)
    return max(
        abs(split_sizes[label, split] / class_size - fraction)
        for label, class_size in class_sizes.items()
        for split, fraction in SplitConfig().fractions.items()
    )
