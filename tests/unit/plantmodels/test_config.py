import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.ea_hfa.config import EAHFAConfig
from plantmodels.networks.pltransformer.config import PLTransformerConfig


@pytest.mark.parametrize(
    ("config_class", "name", "value"),
    [
        (TrainingConfig, "epochs", 0),
        (TrainingConfig, "micro_batch", 1),
        (TrainingConfig, "zoom", math.nan),
        (TrainingConfig, "lr", -1),
        (TrainingConfig, "lr", math.inf),
        (TrainingConfig, "frozen", 1.5),
        (TrainingConfig, "image_size", 31),
        (EAHFAConfig, "width", 30),
        (EAHFAConfig, "t_end", 0),
        (PLTransformerConfig, "depths", [1, 1, 1]),
        (PLTransformerConfig, "dilations", []),
        (PLTransformerConfig, "head_dropout", 1),
    ],
)
def test_invalid_setting_is_reported_with_its_value(config_class, name, value):
    with pytest.raises(PlantlabError) as error:
        config_class(**{name: value})

    assert str(error.value).startswith(name)
    assert f"not {value}" in str(error.value)


def test_each_rank_needs_two_images_of_a_batch():
    config = TrainingConfig(batch_size=7)

    config.validate_world_size(3)
    with pytest.raises(PlantlabError, match="batch_size=7 gives 4 GPUs"):
        config.validate_world_size(4)


def test_learning_rate_warms_up_and_decays_to_the_final_scale():
    config = TrainingConfig(warmup=0.2, final_lr_scale=0.1)

    scales = [config.get_lr_scale(progress) for progress in (0, 0.1, 0.2, 0.6, 1)]

    assert scales == pytest.approx([0.1, 0.55, 1, 0.55, 0.1])


@given(st.integers(32, 1024), st.floats(0.25, 1))
def test_progressive_resizing_is_monotonic_and_ends_at_full_size(image_size, start_size):
    config = TrainingConfig(image_size=image_size, start_size=start_size)

    sizes = [config.get_image_size(progress) for progress in np.linspace(0, 1, 21)]

    assert sizes == sorted(sizes)
    assert abs(sizes[0] - image_size * start_size) < 32
    assert set(sizes[-4:]) == {image_size}


def test_overrides_reach_the_config_that_has_their_key():
    config = RunConfig("ea-hfa", EAHFAConfig(), TrainingConfig())

    actual = config.apply_overrides(alpha=0.1, lr=0.5)

    assert actual == RunConfig("ea-hfa", EAHFAConfig(alpha=0.1), TrainingConfig(lr=0.5))
