import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig, SplitConfig


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [({"train": 0.9}, "train=0.9"), ({"train": 0.75, "val": 0}, "val=0,")],
)
def test_invalid_split_fractions_are_refused(fractions, expected):
    with pytest.raises(PlantlabError, match=expected):
        SplitConfig(**fractions)


@pytest.mark.parametrize(
    ("key", "value"), [("domain", " "), ("classes", ("rust", " ")), ("aliases", {"rust": " "})]
)
def test_blank_name_is_refused(key, value):
    with pytest.raises(PlantlabError, match=f"{key} has the blank value ' '"):
        DataConfig(**{key: value})
