from types import SimpleNamespace

import pytest

from tasks.config.adaptation import adapt_to_dataset
from tasks.config.loader import load_settings

MANIFEST = SimpleNamespace(records=range(2000), count_by_split=lambda: {"train": 1300})
SEARCH_IMAGE_SIZE = "search.ea-hfa.image_size=[128, 224]"


@pytest.mark.parametrize(
    ("preset", "overrides", "is_sweep", "expected"),
    [
        ("default", [], True, "vit_base_patch14_dinov2.lvd142m"),
        ("default", [SEARCH_IMAGE_SIZE], False, "vit_base_patch14_dinov2.lvd142m"),
        ("default", [SEARCH_IMAGE_SIZE], True, "none"),
        *((preset, [], True, "none") for preset in ("quick", "large", "paper", "debug")),
    ],
)
def test_transformer_of_each_preset(params_path, preset, overrides, is_sweep, expected):
    settings = load_settings(params_path, preset, overrides)
    settings = adapt_to_dataset(settings, MANIFEST, is_sweep, budget=None)
    assert settings.run_configs["ea-hfa"].model.transformer == expected
