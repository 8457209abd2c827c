import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from plantmodels.config import TrainingConfig
from plantmodels.data.augmentation import (
    GEOMETRY_PARAMETER_COUNT,
    augment_batch,
    sample_augmentation_parameters,
    transform_feature_maps,
)
from plantmodels.data.decoding.decoder import resize_to_square

SIZE = 32
NO_AUGMENTATION = {"crop": 1, "zoom": 1, "flips": "none", "rotation": 0, "jitter": 0}


def create_config(**overrides):
    return TrainingConfig(image_size=SIZE, **NO_AUGMENTATION | overrides)


def create_repeated_image(size, count=200, low=0, high=256):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(low, high, (1, size, size, 3), dtype=torch.uint8, generator=generator)
    return image.expand(count, -1, -1, -1)


def sample_parameters(pixels):
    return sample_augmentation_parameters(len(pixels), torch.Generator().manual_seed(1))


def collect_distinct_images(images):
    return {image.round().byte().contiguous().numpy().tobytes() for image in images}


def collect_distinct_outputs(pixels, config):
    return collect_distinct_images(augment_batch(pixels, config, sample_parameters(pixels), SIZE))


def test_flips_produce_exactly_the_eight_orientations():
    pixels = create_repeated_image(SIZE)
    rotations = [pixels[0].rot90(quarter_turns).float() for quarter_turns in range(4)]
    expected = collect_distinct_images([*rotations, *(image.flip(0) for image in rotations)])
    assert collect_distinct_outputs(pixels, create_config(flips="all")) == expected


def test_random_crops_are_pixel_exact():
    config = create_config(crop=SIZE / (SIZE + 2))
    pixels = create_repeated_image(config.decode_spec.size)
    crops = [pixels[0, y : y + SIZE, x : x + SIZE].float() for y in range(3) for x in range(3)]
    assert collect_distinct_outputs(pixels, config) == collect_distinct_images(crops)


@pytest.mark.parametrize("overrides", [{"rotation": 30}, {"zoom": 1.5}])
def test_rotation_and_zoom_are_sampled_per_image(overrides):
    pixels = create_repeated_image(SIZE, count=20)
    assert len(collect_distinct_outputs(pixels, create_config(**overrides))) > 15


def test_color_jitter_matches_torchvision():
    pixels = create_repeated_image(SIZE, count=5, low=70, high=140)  # so that neither clips
    parameters = sample_parameters(pixels)

    actual = augment_batch(pixels, create_config(jitter=0.2), parameters, SIZE)

    factors = 0.8 + 0.4 * parameters[GEOMETRY_PARAMETER_COUNT:].T
    for index, (brightness, contrast, saturation) in enumerate(factors.tolist()):
        expected = TF.adjust_brightness(pixels[index].permute(2, 0, 1) / 255, brightness)
        expected = TF.adjust_saturation(TF.adjust_contrast(expected, contrast), saturation)
        torch.testing.assert_close(actual[index], 255 * expected.permute(1, 2, 0), atol=0.1, rtol=0)


def test_zoom_keeps_detail_that_the_plain_size_loses():
    config = create_config(zoom=2, framing="whole")
    stripes = np.tile(np.repeat(np.array([0, 255], np.uint8), 4), (8 * SIZE, SIZE))
    image = Image.fromarray(stripes).convert("RGB")
    parameters = sample_parameters([image])
    parameters[:4] = torch.tensor([[1], [0.5], [0], [0]])  # the top left corner, at full zoom

    def compute_contrast(decode_spec):
        pixels = torch.tensor(resize_to_square(image, decode_spec))[None]
        return augment_batch(pixels, config, parameters, SIZE).std()

    assert compute_contrast(config.augmentation_decode_spec) > 60
    assert compute_contrast(config.decode_spec) < 10


def test_high_resolution_images_get_the_same_geometry():
    config = create_config(zoom=1.5, crop=0.8, flips="all", rotation=20, framing="whole")
    image = Image.linear_gradient("L").convert("RGB")
    parameters = sample_parameters(range(20))

    expected, actual = (
        augment_batch(
            torch.tensor(resize_to_square(image, spec)).expand(20, -1, -1, -1),
            config,
            parameters,
            SIZE,
        )
        for spec in (config.decode_spec, config.augmentation_decode_spec)
    )

    torch.testing.assert_close(actual, expected, rtol=0, atol=5)


@pytest.mark.parametrize("overrides", [{"zoom": 2}, {"framing": "whole"}])
def test_images_are_decoded_larger_only_for_zoom_with_whole_framing(overrides):
    config = create_config(**overrides)

    assert config.augmentation_decode_spec == config.decode_spec


@pytest.mark.parametrize(
    "overrides", [{"flips": "all"}, {"zoom": 2}, {"crop": 0.8, "rotation": 30}]
)
def test_feature_maps_follow_their_images(overrides):
    config = create_config(**overrides)
    ramp = torch.linspace(0, 255, config.decode_spec.size)
    rows, columns = torch.meshgrid(ramp, ramp, indexing="ij")
    images = torch.stack([rows, columns, rows]).expand(20, -1, -1, -1)
    parameters = sample_augmentation_parameters(20, torch.Generator().manual_seed(0))

    augmented = augment_batch(images.permute(0, 2, 3, 1).byte(), config, parameters, SIZE)
    maps = transform_feature_maps(
        torch.nn.functional.adaptive_avg_pool2d(images, 8), config, parameters
    )

    expected = torch.nn.functional.adaptive_avg_pool2d(augmented.permute(0, 3, 1, 2), 8)
    assert (maps - expected).abs().mean() < 4
