from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw
from torch import nn

from plantmodels.evaluation.lesion_fitting import (
    MAX_DISEASED_IMAGES,
    fit_lesion_probe,
    fit_probe_to_images,
    select_probe_records,
)
from plantmodels.evaluation.lesion_maps import compute_lesion_map
from plantmodels.evaluation.post_training import prepare_for_inference
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.base import Network
from tests.support.inference import SAVED_MODEL_DIRECTORY, SyntheticPixelCache, create_manifest
from tests.support.lesions import (
    CHLOROTIC_CLASS,
    HEALTHY_CLASS,
    NECROTIC_CLASS,
    encode_image,
    generate_leaves_with_masks,
    measure_pooled_precision,
)

MANIFEST = create_manifest({("lab", "train"): 40})


class FeaturelessNetwork(Network):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(3, 4)

    def forward(self, images):
        return self.classifier(images.mean(dim=(2, 3)))


@pytest.fixture(scope="module")
def model():
    return TrainedModel.load(SAVED_MODEL_DIRECTORY)


@pytest.fixture(scope="module", params=[[HEALTHY_CLASS], []], ids=["healthy", "no-healthy"])
def fitted_model(model, request):
    model = replace(model, healthy_classes=request.param)
    return fit_lesion_probe(model, SyntheticPixelCache(), MANIFEST)


def test_fitted_map_locates_lesions(fitted_model):
    labels = [NECROTIC_CLASS, CHLOROTIC_CLASS, HEALTHY_CLASS]

    precision = measure_pooled_precision(partial(compute_lesion_map, fitted_model), labels)

    assert precision > 0.9


def test_healthy_leaves_are_dark(fitted_model):
    for data, _ in generate_leaves_with_masks(HEALTHY_CLASS):
        assert compute_lesion_map(fitted_model, data).mean() < 16


def test_saved_model_gives_the_same_map(fitted_model, tmp_path):
    [(data, _)] = generate_leaves_with_masks(NECROTIC_CLASS, image_count=1)
    fitted_model.save(tmp_path)

    loaded_model = TrainedModel.load(tmp_path)

    assert loaded_model.healthy_classes == fitted_model.healthy_classes
    expected = compute_lesion_map(fitted_model, data)
    assert np.array_equal(compute_lesion_map(loaded_model, data), expected)
    assert not np.array_equal(compute_lesion_map(None, data), expected)


def test_discoloration_that_healthy_images_share_is_suppressed(model):
    image = Image.new("RGB", (model.decode_spec.size,) * 2, (70, 130, 55))
    center = image.width // 2
    ImageDraw.Draw(image).circle((center, center), image.width // 6, fill=(200, 40, 40))

    def compute_center_value(is_healthy):
        probe = fit_probe_to_images(model, [np.asarray(image)] * 2, is_healthy)
        lesion_map = compute_lesion_map(replace(model, lesion_probe=probe), encode_image(image))
        return lesion_map[center, center]

    assert compute_center_value([False, True]) < 32 < 128 < compute_center_value([False, False])


def test_network_without_patch_features_gets_no_probe(model):
    model = replace(model, network=FeaturelessNetwork())

    assert fit_lesion_probe(model, SyntheticPixelCache(), MANIFEST).lesion_probe is None


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_only_a_pretrained_network_is_prepared_with_a_probe(model, is_pretrained):
    model = replace(model, network_settings={"pretrained": is_pretrained})
    manifest = create_manifest({("lab", "train"): 12, ("lab", "val"): 8})

    model = prepare_for_inference([HEALTHY_CLASS], model, SyntheticPixelCache(), manifest)

    assert model.healthy_classes == [HEALTHY_CLASS]
    assert (model.lesion_probe is not None) == is_pretrained


def test_sample_is_bounded_and_includes_a_small_domain():
    manifest = create_manifest({("lab", "train"): 1000, ("field", "train"): 8})

    records = select_probe_records(manifest.records, healthy_classes=[])

    assert len(records) == MAX_DISEASED_IMAGES
    assert sum(record.domain == "field" for record in records) == 8
