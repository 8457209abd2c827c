import pytest

from plantmodels.common.errors import PlantlabError
from tasks.config.loader import load_settings
from tasks.pipeline.preflight import validate_networks
from tests.support.params import write_edited_params


@pytest.mark.parametrize("preset", ["default", "quick", "large", "paper", "debug"])
def test_every_network_of_a_preset_builds(params_path, preset):
    assert validate_networks(load_settings(params_path, preset)) is None


def test_impossible_search_choice_is_rejected(params_path, tmp_path):
    path = write_edited_params(params_path, tmp_path, "[512, 256, 128, 48]", "[512, 256, 128, 64]")
    with pytest.raises(PlantlabError, match=r"level 4 .* 49 positions") as error:
        validate_networks(load_settings(path))
    assert "\n" not in str(error.value)
