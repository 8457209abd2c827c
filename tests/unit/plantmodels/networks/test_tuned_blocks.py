import pytest
import torch

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.criterion import CROSS_ENTROPY
from plantmodels.networks.frozen_transformer import FrozenTransformer
from plantmodels.networks.tuned_blocks import TunedBlocks

IMAGE_SIZE = 64
CLASS_COUNT = 5


def create_blocks(name="test_vit", block_count=2):
    torch.manual_seed(0)
    transformer = FrozenTransformer(name, IMAGE_SIZE, False, block_count)
    return transformer, TunedBlocks(transformer, CLASS_COUNT)


def compute_trunk_tokens(transformer, images):
    return transformer.unpack_features(transformer(images)).trunk_tokens


def record_inputs(layer):
    inputs = []
    layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    return inputs


@pytest.mark.parametrize(
    ("name", "block_count"),
    [("test_vit", 1), ("test_vit", 5), ("test_vit2", 2), ("deit_tiny_distilled_patch16_224", 3)],
)
def test_untrained_blocks_complete_the_transformer(name, block_count):
    transformer, blocks = create_blocks(name, block_count)
    images = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    classifier_inputs = record_inputs(blocks.classifier)

    blocks(compute_trunk_tokens(transformer, images))

    tokens = transformer.model.forward_features(images)
    patch_mean = tokens[:, transformer.model.num_prefix_tokens :].mean(dim=1)
    torch.testing.assert_close(classifier_inputs[0], torch.cat([tokens[:, 0], patch_mean], dim=1))


def test_trunk_tokens_follow_the_other_features():
    transformer, _ = create_blocks()
    plain_transformer = FrozenTransformer("test_vit", IMAGE_SIZE, False)
    plain_transformer.load_state_dict(transformer.state_dict())
    images = torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE)

    expected = plain_transformer(images)

    assert transformer(images)[:, : expected.shape[1]].equal(expected)


def test_training_samples_other_patches_for_each_image():
    _, blocks = create_blocks()
    positions = torch.arange(1 + 256.0)
    tokens = positions[None, :, None].expand(4, -1, blocks.classifier.in_features // 2)
    block_inputs = record_inputs(blocks.blocks)

    blocks.compute_loss(tokens, torch.arange(4), CROSS_ENTROPY)

    samples = [frozenset(row) for row in block_inputs[0][:, :, 0].tolist()]
    assert [len(sample) for sample in samples] == [1 + 32] * 4
    assert len(set(samples)) == 4
    assert block_inputs[0][:, 0].eq(0).all()


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [("vit_small_patch16_224", (32, 1 + 2)), ("vit_base_patch16_siglip_224", (12, 2))],
)
def test_wide_blocks_train_on_a_part_of_the_batch(name, expected_shape):
    with torch.device("meta"):
        transformer, blocks = create_blocks(name)
        block_inputs = record_inputs(blocks.blocks)
        tokens = compute_trunk_tokens(transformer, torch.zeros(32, 3, IMAGE_SIZE, IMAGE_SIZE))
        blocks.compute_loss(tokens, torch.zeros(32, dtype=torch.long), CROSS_ENTROPY)
    assert block_inputs[0].shape[:2] == expected_shape


@pytest.mark.parametrize(("name", "block_count"), [("test_vit", 6), ("eva02_tiny_patch14_224", 1)])
def test_impossible_block_count_is_rejected(name, block_count):
    with torch.device("meta"), pytest.raises(PlantlabError, match=f"tuned_blocks.*{name}"):
        create_blocks(name, block_count)
