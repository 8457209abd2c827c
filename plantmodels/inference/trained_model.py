"""A trained model and its stored format: safetensors files and JSON metadata in one directory."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version, write_atomically
from plantmodels.common.gpu_memory import retry_on_out_of_memory
from plantmodels.config import DecodeSpec
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.inference.calibration import Calibration
from plantmodels.inference.extraction import extract_features
from plantmodels.inference.feature_cache import FeatureCache
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.lesion_probe import LesionProbe
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.severity_head import SeverityHead
from plantmodels.networks.base import Network, NetworkOutputs
from plantmodels.networks.ea_hfa.transformer_head import TransformerHead
from plantmodels.networks.registry import create_model
from plantmodels.networks.weights import load_weights, move_to_device, save_tensors

# Version 1 has no calibration, 2 no framing, 3 no `tuned_blocks`, and 4 one label and no severity.
FORMAT_VERSION = 5
METADATA_FILENAME = "model.json"
WEIGHTS_FILENAME = "weights.safetensors"
CALIBRATION_FILENAME = "calibration.safetensors"
LESION_PROBE_FILENAME = "lesion-probe.safetensors"
SEVERITY_FILENAME = "severity.safetensors"
BATCH_SIZE_BY_DEVICE = {"cpu": 16, "cuda": 128}
BATCHES_PER_CHUNK = 4


@dataclass(frozen=True)
class TrainedModel:
    """A network with its class names, preprocessing and optional calibration."""

    network_name: str
    network_settings: dict[str, Any]  # keyword arguments of `create_model`
    classes: list[str]
    preprocessing: Preprocessing
    network: Network
    calibration: Calibration | None = None
    healthy_classes: list[str] = field(default_factory=list)  # a subset of `classes`
    lesion_probe: LesionProbe | None = None
    label_rule: LabelRule | None = None  # of a multi-label model
    severity_head: SeverityHead | None = None
    returns_embeddings: bool = False  # in its `Predictions`; not saved
    feature_cache: FeatureCache | None = None  # of the network's frozen transformer; not saved
    transformer_precision: str = "float32"  # without a `feature_cache`; not saved

    @property
    def device(self) -> torch.device:
        """The device of the network's parameters."""
        return next(self.network.parameters()).device

    @property
    def decode_spec(self) -> DecodeSpec:
        """How an input image is decoded to a square."""
        return self.preprocessing.decode_spec

    @property
    def chunk_size(self) -> int:
        """The number of images to decode before each call of `predict_batch`."""
        return BATCHES_PER_CHUNK * BATCH_SIZE_BY_DEVICE[self.device.type]

    @property
    def severity_grades(self) -> tuple[str, ...]:
        """The grades of the severity output, ascending. It is empty if there is none."""
        return self.severity_head.grades if self.severity_head else ()

    def attach_feature_cache(self, directory: Path, precision: str = "auto") -> "TrainedModel":
        """Return a copy that caches its frozen features, if it has any, in `directory`."""
        if not isinstance(self.network, TransformerHead):
            return self
        cache = FeatureCache(directory, self.network.transformer, self.preprocessing, precision)
        return replace(self, feature_cache=cache)

    def load_frozen_features(self, pixels: Tensor) -> Tensor:
        """Return the frozen transformer's packed features for uint8 `pixels` (B, H, W, 3)."""
        assert isinstance(self.network, TransformerHead)
        if self.feature_cache is not None:
            return self.feature_cache.load_features(pixels)
        images = self.preprocessing(pixels)
        return extract_features(self.network.transformer, images, self.transformer_precision)

    def prepare_inputs(self, pixels: Tensor) -> list[Tensor]:
        """Return the network's arguments for uint8 `pixels`: images, and any frozen features."""
        inputs = [self.preprocessing(pixels)]
        if isinstance(self.network, TransformerHead):
            inputs.append(self.load_frozen_features(pixels))
        return inputs

    def run_network(self, pixels: Tensor) -> NetworkOutputs:
        """Run the network on uint8 `pixels` (B, H, W, 3), without the calibration."""
        return self.network.compute_outputs(*self.prepare_inputs(pixels))

    def compute_patch_features(self, pixels: Tensor) -> Sequence[Tensor]:
        """Return the network's feature maps for uint8 `pixels` (B, H, W, 3), shallow to deep."""
        return self.network.compute_patch_features(*self.prepare_inputs(pixels))

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Map uint8 `pixels` (B, H, W, 3) to probabilities and OOD scores.

        Any severity probabilities and embeddings follow. Without a calibration, every
        out-of-distribution (OOD) score is 0.
        """
        if self.calibration or self.severity_head or self.returns_embeddings:
            outputs = self.run_network(pixels)
        else:
            logits = self.network(*self.prepare_inputs(pixels))
            outputs = NetworkOutputs(logits, embedding=logits)
        # A distance is a difference of large terms, which cancels catastrophically in bf16.
        with torch.autocast(pixels.device.type, enabled=False):
            if self.calibration:
                tensors = list(self.calibration(outputs))
            else:
                probabilities = outputs.logits.float().softmax(dim=1)
                tensors = [probabilities, torch.zeros_like(probabilities[:, 0])]
            if self.severity_head:
                tensors.append(self.severity_head(outputs))
        if self.returns_embeddings:
            tensors.append(outputs.embedding.float())
        return tuple(tensors)

    def predict_batch(self, pixels: Sequence[np.ndarray]) -> Predictions:
        """Predict on any number of images that are decoded with `decode_spec`."""
        if len(pixels) == 0:
            return Predictions(self.classes, np.empty((0, len(self.classes))), np.empty(0))
        arrays = [tensor.numpy() for tensor in self.map_batches(self.compute_outputs, pixels)]
        return Predictions(
            self.classes,
            probabilities=arrays[0],
            ood_scores=arrays[1],
            label_rule=self.label_rule,
            severity_grades=self.severity_grades,
            severity_probabilities=arrays[2] if self.severity_head else None,
            embeddings=arrays[-1] if self.returns_embeddings else None,
        )

    def map_batches(
        self, function: Callable[[Tensor], tuple[Tensor, ...]], pixels: Sequence[np.ndarray]
    ) -> list[Tensor]:
        """Apply `function` to batches of `pixels` on the device, as `map_slices` does."""

        def apply_to_pixels(rows: slice) -> tuple[Tensor, ...]:
            return function(torch.from_numpy(np.stack(pixels[rows])).to(self.device))

        return self.map_slices(apply_to_pixels, len(pixels))

    @torch.no_grad()
    def map_slices(
        self, function: Callable[[slice], tuple[Tensor, ...]], image_count: int
    ) -> list[Tensor]:
        """Call `function` with each batch's slice, and concatenate each of its outputs on the CPU.

        An output has a row for each image. The network is put in evaluation mode. The batch size
        is halved if GPU memory runs out.
        """

        def run_batches(batch_size: int) -> list[Tensor]:
            # Small tensors that outlive their batch would fragment the heap, which then grows by a
            # batch's temporary arrays each time. The rows are therefore copied to one allocation.
            outputs: list[Tensor] = []
            for start in range(0, image_count, batch_size):
                batch_outputs = function(slice(start, start + batch_size))
                outputs = outputs or [
                    rows.new_empty(image_count, *rows.shape[1:]) for rows in batch_outputs
                ]
                for output, rows in zip(outputs, batch_outputs, strict=True):
                    output[start : start + batch_size] = rows
            return outputs

        self.network.eval()
        outputs, _ = retry_on_out_of_memory(
            run_batches, BATCH_SIZE_BY_DEVICE[self.device.type], min_batch_size=1
        )
        return [output.cpu() for output in outputs]

    def save(self, directory: Path) -> None:
        """Write the model to `directory`. The metadata goes last, and marks it as complete."""
        with write_atomically(directory / WEIGHTS_FILENAME) as temporary_path:
            save_tensors(self.network.state_dict(), temporary_path)
        calibration_metadata = None
        if self.calibration is not None:
            calibration_metadata = {"domains": self.calibration.domains}
            with write_atomically(directory / CALIBRATION_FILENAME) as temporary_path:
                save_file(self.calibration.state_dict(), temporary_path)
        if self.lesion_probe is not None:
            with write_atomically(directory / LESION_PROBE_FILENAME) as temporary_path:
                save_file(vars(self.lesion_probe), temporary_path)
        if self.severity_head is not None:
            with write_atomically(directory / SEVERITY_FILENAME) as temporary_path:
                save_file(self.severity_head.state_dict(), temporary_path)
        metadata = {
            "format": FORMAT_VERSION,
            "network": self.network_name,
            "settings": self.network_settings,
            "classes": self.classes,
            "healthy_classes": self.healthy_classes,
            "lesion_probe": self.lesion_probe is not None,
            "additional_labels": self.label_rule and self.label_rule.to_dict(),
            "severity_grades": self.severity_grades,
            "preprocessing": self.preprocessing.to_dict(),
            "calibration": calibration_metadata,
        }
        with write_atomically(directory / METADATA_FILENAME) as temporary_path:
            temporary_path.write_text(json.dumps(metadata, indent=2))

    @classmethod
    def load(cls, directory: Path, device: torch.device | str = "cpu") -> "TrainedModel":
        """Read a model of format `FORMAT_VERSION` or earlier from `directory` onto `device`."""
        metadata_path = directory / METADATA_FILENAME
        if not metadata_path.is_file():
            raise PlantlabError(
                f"{directory} holds no saved model: it has no {METADATA_FILENAME}. Pass the "
                f"directory that contains {METADATA_FILENAME} and {WEIGHTS_FILENAME}."
            )
        metadata = json.loads(metadata_path.read_text())
        validate_format_version(metadata["format"], FORMAT_VERSION, directory)
        preprocessing = Preprocessing.from_dict(metadata["preprocessing"])
        network = create_untrained_network(
            metadata["network"],
            metadata["settings"],
            len(metadata["classes"]),
            preprocessing.crop_size,
        )
        load_weights(network, directory / WEIGHTS_FILENAME)
        calibration = None
        if metadata.get("calibration"):
            tensors = load_file(directory / CALIBRATION_FILENAME)
            calibration = Calibration(metadata["calibration"]["domains"], tensors).to(device)
        lesion_probe = None
        if metadata.get("lesion_probe"):
            lesion_probe = LesionProbe(**load_file(directory / LESION_PROBE_FILENAME))
        severity_head = None
        if metadata.get("severity_grades"):
            tensors = load_file(directory / SEVERITY_FILENAME)
            severity_head = SeverityHead(metadata["severity_grades"], tensors).to(device)
        return cls(
            network_name=metadata["network"],
            network_settings=metadata["settings"],
            classes=metadata["classes"],
            preprocessing=preprocessing,
            network=move_to_device(network, device),
            calibration=calibration,
            healthy_classes=metadata.get("healthy_classes", []),
            lesion_probe=lesion_probe,
            label_rule=LabelRule.from_dict(metadata.get("additional_labels")),
            severity_head=severity_head,
        )


def create_untrained_network(
    network_name: str, network_settings: dict[str, Any], class_count: int, image_size: int
) -> Network:
    """Create a randomly initialized network, without downloading pretrained weights."""
    options = network_settings | {"pretrained": False}
    return create_model(network_name, class_count, image_size=image_size, **options)
