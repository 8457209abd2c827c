"""Compare a frozen transformer with the alternatives that cost more, or less, to train.

    python -m benchmarks.transformer_variants WORKSPACE [--transformer NAME] [--variants NAME ...]

Each variant is fitted on the training split, and scored on its validation and gate splits.
Its gain is paired with the default: a linear probe on frozen features at 224 px.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from plantmodels.common.hardware import select_device
from plantmodels.common.memory import retain_freed_memory
from plantmodels.config import DecodeSpec
from plantmodels.data.image_dataset import generate_shuffled_batches
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.evaluation.results import compute_group_indices, sample_bootstrap_weights
from plantmodels.evaluation.temperature import fit_temperature
from plantmodels.inference.extraction import MAX_SHARD_SIZE
from plantmodels.inference.feature_cache import FeatureCache
from plantmodels.networks.frozen_transformer import FrozenTransformer, get_embedding
from plantmodels.networks.linear_probe import LinearProbe
from plantmodels.networks.tuned_blocks import TunedBlocks
from plantmodels.training.ensemble import LabeledEmbeddings, select_linear_probe
from tasks.common.workspace import Workspace
from tasks.storage.store_selection import open_pixel_cache

IMAGE_SIZE = 224
HIGH_RESOLUTION_SIZE = 322
BATCH_SIZE = 16
TUNED_BLOCK_COUNT = 3
EPOCH_COUNT = 3
# The first two are those of the `field` preset's fine-tuned transformer.
HEAD_LR = 1e-3
BLOCK_LR = 5e-5
ADAPTER_LR = 1e-3
ADAPTER_RANK = 8
LABEL_SMOOTHING = 0.1


class LowRankAdapter(nn.Module):
    """Adds a trained product of rank ADAPTER_RANK, initially zero, to a frozen weight (LoRA)."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(ADAPTER_RANK, layer.in_features))
        self.down.data /= math.sqrt(layer.in_features)
        self.up = nn.Parameter(torch.zeros(layer.out_features, ADAPTER_RANK))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def add_adapters(blocks: nn.Module) -> None:
    """Freeze `blocks`, and give each of their linear layers a `LowRankAdapter`."""
    blocks.requires_grad_(False)
    for layer in list(blocks.modules()):
        if isinstance(layer, nn.Linear):
            register_parametrization(layer, "weight", LowRankAdapter(layer))


class VariantComparison:
    """Each `predict_*` method returns logits for `held_out_records`."""

    def __init__(self, workspace: Workspace, transformer_name: str) -> None:
        self.transformer_name = transformer_name
        self.device = select_device()
        self.pixel_cache = open_pixel_cache(workspace)
        manifest = self.pixel_cache.store.load_manifest()
        train, val, gate = map(manifest.get_split, ("train", "val", "gate"))
        self.train_count = len(train)
        self.val_count = len(val)
        self.held_out_records = val + gate
        self.records = train + val + gate
        self.class_count = len(manifest.classes)
        labels = [manifest.classes.index(record.label) for record in self.records]
        self.labels = torch.tensor(labels, device=self.device)
        self.held_out_labels = self.labels[self.train_count :].cpu()

    def predict_frozen(self, image_size: int = IMAGE_SIZE) -> Tensor:
        """Fit the default probe. The features go through the workspace's feature cache."""
        transformer, preprocessing = self._create_transformer(image_size)
        directory = self.pixel_cache.feature_directory
        cache = FeatureCache(directory, transformer, preprocessing, "float32")
        embeddings = self._map_batches(
            lambda pixels: get_embedding(cache.load_features(pixels)), image_size
        )
        return self._fit_probe(embeddings)

    def predict_bf16(self) -> Tensor:
        """Round each layer's weights, inputs and outputs to bf16, which any CPU can do quickly."""
        transformer, preprocessing = self._create_transformer(IMAGE_SIZE)
        for layer in transformer.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.bfloat16().float()
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
                layer.register_forward_hook(lambda _, __, output: output.bfloat16().float())
        embeddings = self._map_batches(
            lambda pixels: get_embedding(transformer(preprocessing(pixels))), IMAGE_SIZE
        )
        return self._fit_probe(embeddings)

    def predict_tuned(self, has_adapters: bool) -> Tensor:
        """Train the last blocks, or adapters on them, from the tokens of the blocks before."""
        transformer, tokens = self._trunk_outputs
        torch.manual_seed(0)
        tail = TunedBlocks(transformer, self.class_count)
        if has_adapters:
            add_adapters(tail.blocks)
        tail.to(self.device)
        block_parameters = [value for value in tail.blocks.parameters() if value.requires_grad]
        groups = [{"params": block_parameters}, {"params": tail.classifier.parameters()}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
        step_count = EPOCH_COUNT * self.train_count // BATCH_SIZE
        learning_rates = [ADAPTER_LR if has_adapters else BLOCK_LR, HEAD_LR]
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, learning_rates, step_count, pct_start=0.1, cycle_momentum=False
        )
        batches = generate_shuffled_batches(self.train_count, BATCH_SIZE, 0, 0)
        for _, indices in zip(range(step_count), batches, strict=False):
            optimizer.zero_grad()
            logits = tail(tokens[indices])
            loss = F.cross_entropy(logits, self.labels[indices], label_smoothing=LABEL_SMOOTHING)
            loss.backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            held_out_batches = tokens[self.train_count :].split(BATCH_SIZE)
            return torch.cat([tail(batch) for batch in held_out_batches]).cpu()

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """Divide `logits` by the temperature that fits the validation split."""
        val_slice = slice(self.val_count)
        return logits / fit_temperature(logits[val_slice], self.held_out_labels[val_slice])

    def format_score(self, logits: Tensor, baseline_logits: Tensor) -> str:
        """Return the accuracy of `logits`, and its paired gain with a 95% interval over groups."""
        is_correct, is_baseline_correct = (
            (values.argmax(dim=1) == self.held_out_labels).double().numpy()
            for values in (logits, baseline_logits)
        )
        gains = 100 * (is_correct - is_baseline_correct)
        group_indices = compute_group_indices(self.held_out_records)
        weights = sample_bootstrap_weights(group_indices)[:, group_indices]
        lower, upper = np.quantile(weights @ gains / weights.sum(axis=1), [0.025, 0.975])
        return f"{is_correct.mean():.1%}, {gains.mean():+.1f} ({lower:.1f} to {upper:.1f})"

    @cached_property
    def _trunk_outputs(self) -> tuple[FrozenTransformer, Tensor]:
        """The transformer, and each record's float16 tokens before the tuned blocks."""
        transformer, preprocessing = self._create_transformer(IMAGE_SIZE, TUNED_BLOCK_COUNT)
        trunk = copy.deepcopy(transformer.model)
        trunk.blocks = trunk.blocks[:-TUNED_BLOCK_COUNT]
        trunk.norm = nn.Identity()
        tokens = self._map_batches(
            lambda pixels: trunk.forward_features(preprocessing(pixels)).half(), IMAGE_SIZE
        )
        return transformer, tokens

    def _create_transformer(
        self, image_size: int, tuned_block_count: int = 0
    ) -> tuple[FrozenTransformer, Preprocessing]:
        transformer = FrozenTransformer(
            self.transformer_name, image_size, pretrained=True, tuned_block_count=tuned_block_count
        )
        config = transformer.model.pretrained_cfg
        decode_spec = DecodeSpec(image_size, "whole")
        preprocessing = Preprocessing(decode_spec, image_size, config["mean"], config["std"])
        return transformer.to(self.device), preprocessing

    @torch.no_grad()
    def _map_batches(self, function: Callable[[Tensor], Tensor], image_size: int) -> Tensor:
        pixels = self.pixel_cache.load_pixels(self.records, DecodeSpec(image_size, "whole"))
        batches = torch.from_numpy(np.stack(pixels)).split(MAX_SHARD_SIZE)
        return torch.cat([function(batch.to(self.device)).clone() for batch in batches])

    def _fit_probe(self, embeddings: Tensor) -> Tensor:
        probe = LinearProbe(embeddings.shape[1], self.class_count).to(self.device)
        val_end = self.train_count + self.val_count
        train, val = (
            LabeledEmbeddings(embeddings[rows], self.labels[rows])
            for rows in (slice(self.train_count), slice(self.train_count, val_end))
        )
        select_linear_probe(probe, train, val)
        return probe(embeddings[self.train_count :]).cpu()


VARIANTS: dict[str, Callable[[VariantComparison], Tensor]] = {
    "frozen": VariantComparison.predict_frozen,
    "last-blocks": lambda comparison: comparison.predict_tuned(has_adapters=False),
    "adapters": lambda comparison: comparison.predict_tuned(has_adapters=True),
    "high-resolution": lambda comparison: comparison.predict_frozen(HIGH_RESOLUTION_SIZE),
    "bf16": VariantComparison.predict_bf16,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--transformer", default="vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    comparison = VariantComparison(Workspace(options.workspace), options.transformer)
    print(f"{len(comparison.held_out_records)} held-out images.\n")
    print("| Variant | CPU minutes | Top-1, gain | Averaged with the frozen probe |")
    print("|---|---|---|---|")
    baseline_logits = None
    for name in dict.fromkeys(["frozen", *options.variants]):
        start_time = time.process_time()
        logits = comparison.calibrate_logits(VARIANTS[name](comparison))
        minutes = (time.process_time() - start_time) / 60
        baseline_logits = logits if baseline_logits is None else baseline_logits
        score = comparison.format_score(logits, baseline_logits)
        mean_score = comparison.format_score(logits + baseline_logits, baseline_logits)
        print(f"| {name} | {minutes:.1f} | {score} | {mean_score} |", flush=True)


if __name__ == "__main__":
    with retain_freed_memory():  # as in a training run
        main()
