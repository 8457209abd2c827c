from types import SimpleNamespace

import pytest
import torch

from plantmodels.common.errors import PlantlabError
from plantmodels.config import DecodeSpec
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.inference.feature_cache import SIZE_VARIABLE, FeatureCache
from plantmodels.networks.frozen_transformer import FrozenTransformer

SIZE = 32
PREPROCESSING = Preprocessing(DecodeSpec(SIZE, "whole"), SIZE, (0.5,) * 3, (0.25,) * 3)
PIXELS = torch.randint(256, (12, SIZE, SIZE, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture
def transformer():
    """A transformer whose `image_count` is the number of images that it has processed."""
    transformer = FrozenTransformer("test_vit", SIZE, pretrained=False)
    transformer.image_count = 0

    def count_images(_module, inputs):
        transformer.image_count += len(inputs[0])

    transformer.register_forward_pre_hook(count_images)
    return transformer


def load_features(directory, transformer, pixels):
    return FeatureCache(directory, transformer, PREPROCESSING, "float32").load_features(pixels)


def limit_entry_count(monkeypatch, directory, entry_count):
    entry_bytes = next(directory.rglob("*.npy")).stat().st_size
    monkeypatch.setenv(SIZE_VARIABLE, str((entry_count + 0.5) * entry_bytes / 1e9))


def test_only_new_images_are_computed(tmp_path, transformer):
    load_features(tmp_path, transformer, PIXELS[::2])
    features = load_features(tmp_path, transformer, PIXELS)
    assert transformer.image_count == len(PIXELS)
    torch.testing.assert_close(
        features.float(), transformer(PREPROCESSING(PIXELS)), atol=2e-3, rtol=2e-3
    )


def test_other_weights_have_other_entries(tmp_path, transformer):
    original = load_features(tmp_path, transformer, PIXELS)
    transformer.model.norm.weight.mul_(2)
    assert not torch.allclose(load_features(tmp_path, transformer, PIXELS), original)


@pytest.mark.parametrize("byte_count", [0, 20, 500])
def test_truncated_entry_is_computed_again(tmp_path, transformer, byte_count):
    expected = load_features(tmp_path, transformer, PIXELS[:1])
    (path,) = tmp_path.rglob("*.npy")
    path.write_bytes(path.read_bytes()[:byte_count])
    assert load_features(tmp_path, transformer, PIXELS[:1]).equal(expected)


def test_least_recently_used_entries_are_evicted(tmp_path, transformer, monkeypatch):
    load_features(tmp_path, transformer, PIXELS[:4])
    limit_entry_count(monkeypatch, tmp_path, 4)
    load_features(tmp_path, transformer, PIXELS[:2])
    load_features(tmp_path, transformer, PIXELS[4:6])
    assert len(list(tmp_path.rglob("*.npy"))) == 4

    transformer.image_count = 0
    load_features(tmp_path, transformer, PIXELS[[0, 1, 4, 5]])
    assert transformer.image_count == 0


def test_dataset_larger_than_the_cache_keeps_its_first_entries(tmp_path, transformer, monkeypatch):
    load_features(tmp_path, transformer, PIXELS[:1])
    limit_entry_count(monkeypatch, tmp_path, 5)
    cache = FeatureCache(tmp_path, transformer, PREPROCESSING, "float32")
    expected = cache.load_features(PIXELS)

    transformer.image_count = 0
    torch.testing.assert_close(cache.load_features(PIXELS), expected, atol=2e-3, rtol=2e-3)
    assert transformer.image_count == len(PIXELS) - 5
    assert len(list(tmp_path.rglob("*.npy"))) == 5


def test_nearly_full_disk_is_not_written_to(tmp_path, transformer, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1e9))
    assert len(load_features(tmp_path, transformer, PIXELS)) == len(PIXELS)
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_invalid_limit_is_rejected(tmp_path, transformer, monkeypatch, text):
    monkeypatch.setenv(SIZE_VARIABLE, text)
    with pytest.raises(PlantlabError, match=text):
        load_features(tmp_path, transformer, PIXELS)
