"""Classify images with Pillow and eager PyTorch in float32, and print CSV.

The arguments are a saved model's directory, and a directory with one subdirectory per class.
"""

import csv
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.plain.networks import create_plain_network
from plantmodels.common.hardware import select_device


def load_model(model_directory: Path) -> tuple[nn.Module, transforms.Compose, list[str]]:
    """Return the network in evaluation mode, its preprocessing and its class names."""
    metadata = json.loads((model_directory / "model.json").read_text())
    preprocessing = metadata["preprocessing"]
    classes = metadata["classes"]
    hyperparameters = metadata["settings"] | {"pretrained": False}
    network = create_plain_network(
        metadata["network"], hyperparameters, len(classes), preprocessing["size"]
    )
    network.load_state_dict(load_file(model_directory / "weights.safetensors"))
    transform = transforms.Compose(
        [
            transforms.Resize(preprocessing["side"]),
            transforms.CenterCrop(preprocessing["size"]),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing["mean"], preprocessing["std"]),
        ]
    )
    return network.eval(), transform, classes


@torch.inference_mode()
def main(model_directory: str, image_directory: str) -> None:
    network, transform, classes = load_model(Path(model_directory))
    device = select_device()
    network.to(device)
    dataset = ImageFolder(image_directory, transform)
    paths = (path for path, _ in dataset.samples)
    writer = csv.writer(sys.stdout)
    writer.writerow(["path", "label", "confidence"])
    for images, _ in DataLoader(dataset, batch_size=16, num_workers=2):
        probabilities = network(images.to(device)).softmax(dim=1).cpu()
        confidences, class_indices = probabilities.max(dim=1)
        for confidence, class_index in zip(confidences, class_indices, strict=True):
            writer.writerow([next(paths), classes[class_index], f"{confidence:.4f}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
