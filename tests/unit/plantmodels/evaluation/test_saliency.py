"""Entropy maps, Grad-CAM and their rendering."""

import numpy as np
import pytest
import torch
from PIL import Image

from plantmodels.evaluation.explanations import PANEL_SIZE, ExplanationWriter
from plantmodels.evaluation.saliency import compute_saliency_maps
from tests.support.inference import (
    GOLDEN_DIRECTORY,
    create_untrained_model,
    generate_held_out_leaves,
    generate_leaf,
    get_calibrated_model,
)
from tests.support.training import CLASSES

pytestmark = pytest.mark.xdist_group("calibrated-models")  # each process trains them once

LEAF_PATH = GOLDEN_DIRECTORY / "images" / "synthetic_healthy.png"


@pytest.mark.parametrize(
    ("network_name", "image_size", "min_embedding_size"),
    [
        ("test_convnext", 64, 17),
        ("test_resnet", 64, 17),
        ("test_vit", 160, 17),
        ("swin_tiny_patch4_window7_224", 224, 17),
        # These have no standard feature stages, so their embedding may be the logits.
        ("coat_lite_tiny", 64, len(CLASSES)),
        ("pit_ti_224", 64, len(CLASSES)),
    ],
)
def test_timm_network_has_grad_cam_and_embedding(network_name, image_size, min_embedding_size):
    model = create_untrained_model(network_name, image_size)
    leaf = generate_leaf(CLASSES[0], seed=0, size=image_size)

    (saliency_map,) = compute_saliency_maps(model, leaf)
    with torch.no_grad():
        embeddings = model.run_network(torch.tensor(leaf[None])).embedding

    height, width = saliency_map.heatmap.shape
    assert height == width > 1
    assert embeddings.shape[1] >= min_embedding_size


def test_selected_points_are_brightest_cells():
    model = get_calibrated_model("ea-hfa")
    saliency_maps = compute_saliency_maps(model, generate_held_out_leaves()[0])

    assert len(saliency_maps) == len(model.network.k)
    for saliency_map in saliency_maps:
        values = saliency_map.heatmap.flatten()
        unselected_values = np.delete(values, saliency_map.point_indices)
        assert values[saliency_map.point_indices].min() >= unselected_values.max(initial=0)


def test_grad_cam_has_no_points():
    model = get_calibrated_model("pltransformer")
    (saliency_map,) = compute_saliency_maps(model, generate_held_out_leaves()[0])
    assert len(saliency_map.point_indices) == 0


@pytest.mark.parametrize(("network_name", "column_count"), [("ea-hfa", 3), ("pltransformer", 2)])
def test_explanation_shows_image_beside_maps(tmp_path, network_name, column_count):
    writer = ExplanationWriter(get_calibrated_model(network_name), tmp_path)
    with Image.open(writer.write_explanation(LEAF_PATH)) as explanation:
        assert explanation.width == column_count * PANEL_SIZE


def test_explanation_never_overwrites_a_file(tmp_path):
    existing_path = tmp_path / "synthetic_healthy.explained.jpg"
    existing_path.write_text("original")
    writer = ExplanationWriter(get_calibrated_model("pltransformer"), tmp_path)

    names = [writer.write_explanation(LEAF_PATH).name for _ in range(2)]

    assert names == ["synthetic_healthy-2.explained.jpg", "synthetic_healthy-3.explained.jpg"]
    assert existing_path.read_text() == "original"
