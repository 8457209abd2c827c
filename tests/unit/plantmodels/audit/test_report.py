import numpy as np
import pytest
from PIL import Image, ImageOps

from plantmodels.audit import probes
from plantmodels.audit.report import generate_dataset_report
from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.data.decoding.decoder import decode_square
from tests.support.dataset_builder import POWDER, DatasetBuilder, draw_leaves, encode_jpeg

MISLABELED_PATH = "red/<b>mislabeled.jpg"


def compute_color_embeddings(files):
    """Replace the pretrained network by the mean color."""
    for data in files:
        embedding = np.zeros(probes.EMBEDDING_DIMENSIONS, np.float16)
        embedding[:3] = decode_square(data, DecodeSpec(16)).mean(axis=(0, 1)) - 128
        yield embedding


@pytest.fixture
def dataset(tmp_path):
    """Two tinted classes, with a wrong label, a duplicate and a rejected file."""
    images = {}
    for seed, color in enumerate(("red", "blue")):
        for length, leaf in enumerate(draw_leaves(16, seed, POWDER), 1):
            tinted_leaf = Image.blend(leaf, Image.new("RGB", leaf.size, color), 0.4)
            images[f"{color}/{'x' * length}.jpg"] = tinted_leaf
    images[MISLABELED_PATH] = images.pop("blue/x.jpg")
    images["red/mirrored.jpg"] = ImageOps.mirror(images["red/x.jpg"])
    files = {path: encode_jpeg(image) for path, image in images.items()}
    dataset = DatasetBuilder(tmp_path)
    dataset.add_files(files | {"red/empty.jpg": b""})
    return dataset


def test_report_finds_label_errors_duplicates_and_background_bias(dataset, monkeypatch):
    monkeypatch.setattr(probes, "_compute_embeddings", compute_color_embeddings)

    report = generate_dataset_report(dataset.store.load_manifest(), dataset.cache)

    assert report.metrics["photos"] == 33
    assert report.metrics["likely_wrong_labels"] == 1
    assert report.metrics["files_with_copies"] == 2
    assert report.metrics["files_set_aside"] == 1
    assert report.metrics["background_accuracy/lab"] > 0.9
    assert "red/&lt;b&gt;mislabeled.jpg" in report.html
    assert MISLABELED_PATH not in report.html


def test_report_skips_label_check_without_pretrained_weights(dataset, monkeypatch):
    def raise_download_error(*arguments, **options):
        raise PlantlabError("No weights were downloaded; set pretrained to false.")

    monkeypatch.setattr(probes, "create_timm_model", raise_download_error)

    report = generate_dataset_report(dataset.store.load_manifest(), dataset.cache)

    assert "likely_wrong_labels" not in report.metrics
    assert "No weights were downloaded." in report.html
