from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from plantmodels.inference.extraction import extract_features
from plantmodels.networks.frozen_transformer import FrozenTransformer

SIZE = 32


@pytest.fixture(scope="module")
def transformer():
    return FrozenTransformer("test_vit", SIZE, pretrained=False)


@pytest.fixture(params=[1, 2, 5])
def thread_count(request):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(original_count)


@pytest.mark.parametrize("image_count", [1, 2, 7, 23])
def test_features_are_those_of_one_forward_pass(transformer, thread_count, image_count):
    images = torch.randn(image_count, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))

    features = extract_features(transformer, images, "float32")

    torch.testing.assert_close(features, transformer(images), atol=1e-4, rtol=1e-4)


def test_thread_count_is_restored_for_this_thread_and_new_ones(transformer, thread_count):
    extract_features(transformer, torch.zeros(6, 3, SIZE, SIZE), "float32")

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == thread_count
    assert torch.get_num_threads() == thread_count


def test_every_shard_has_the_requested_precision(transformer, thread_count):
    dtypes = set()
    layer = transformer.model.blocks[0].mlp.fc1

    with layer.register_forward_hook(lambda _layer, _inputs, output: dtypes.add(output.dtype)):
        extract_features(transformer, torch.zeros(6, 3, SIZE, SIZE), "bf16")

    assert dtypes == {torch.bfloat16}
