"""A plain PyTorch training loop: ImageFolder, torchvision's transforms, bf16 and channels-last."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.plain.networks import create_plain_network
from plantmodels.common.hardware import create_autocast, select_device
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.evaluation.metrics import compute_confusion_matrix, compute_summary_metrics
from plantmodels.networks.criterion import Criterion

DEVICE = select_device()


class PlainTrainer:
    """The baseline trainer. It takes a `RunConfig`, to share plantlab's hyperparameters."""

    def __init__(self, run_config: RunConfig, train_directory: Path, cpu_count: int = 0) -> None:
        self.cpu_count = cpu_count or len(os.sched_getaffinity(0))
        config = run_config.training
        self.config = config
        torch.manual_seed(config.seed)
        torch.backends.cudnn.benchmark = True
        dataset = ImageFolder(train_directory)
        self.classes = dataset.classes
        sampler = RandomSampler(dataset, num_samples=int(config.passes * len(dataset)))
        network = create_plain_network(
            run_config.network, vars(run_config.model), len(self.classes), config.image_size
        )
        self.network = network.to(DEVICE, memory_format=torch.channels_last)
        self.train_loader = self._create_loader(
            train_directory, _create_augmentations(config), sampler=sampler, drop_last=True
        )
        pretrained = set(network.get_pretrained_parameters())
        parameters = list(network.parameters())
        parameter_groups = [
            {
                "params": [parameter for parameter in parameters if parameter not in pretrained],
                "lr": config.lr,
            },
            {
                "params": [parameter for parameter in parameters if parameter in pretrained],
                "lr": config.lr * config.backbone_lr_scale,
            },
        ]
        self.optimizer = torch.optim.AdamW(
            parameter_groups, weight_decay=config.weight_decay, fused=True
        )
        self.total_steps = config.epochs * len(self.train_loader)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: config.get_lr_scale(step / self.total_steps)
        )

    def train_epoch(self) -> Iterator[Tensor]:
        """Run one epoch's optimizer steps, yielding the loss of each."""
        self.network.train()
        for images, labels in map(_move_to_device, self.train_loader):
            # A float would make `torch.compile` specialize on its value.
            progress = torch.full((), self.scheduler.last_epoch / self.total_steps, device=DEVICE)
            with create_autocast(DEVICE, "auto"):
                losses = self.network.compute_losses(
                    images, labels, progress, Criterion(self.config.label_smoothing)
                )
            losses["loss"].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            yield losses["loss"]

    def fit(self, val_directory: Path) -> Iterator[dict[str, float]]:
        """Train for all epochs, yielding the metrics on `val_directory` after each."""
        center_crop = [
            v2.Resize(self.config.decode_spec.size),
            v2.CenterCrop(self.config.image_size),
        ]
        val_loader = self._create_loader(val_directory, center_crop)
        for _ in range(self.config.epochs):
            for _ in self.train_epoch():
                pass
            yield self._evaluate_network(val_loader)

    def _evaluate_network(self, loader: DataLoader) -> dict[str, float]:
        self.network.eval()
        with torch.inference_mode(), create_autocast(DEVICE, "auto"):
            batch_predictions = [
                self.network(images).argmax(dim=1) for images, _ in map(_move_to_device, loader)
            ]
        targets = torch.tensor(loader.dataset.targets).numpy()
        predictions = torch.cat(batch_predictions).cpu().numpy()
        confusion_matrix = compute_confusion_matrix(targets, predictions, len(self.classes))
        return compute_summary_metrics(confusion_matrix)

    def _create_loader(
        self, directory: Path, transforms: list[v2.Transform], **loader_options: Any
    ) -> DataLoader:
        normalize = v2.Normalize(self.network.input_mean, self.network.input_std)
        transform = v2.Compose(
            [v2.ToImage(), *transforms, v2.ToDtype(torch.float32, scale=True), normalize]
        )
        if DEVICE.type == "cuda":  # on a CPU, workers would only take cores from the network
            loader_options |= {
                "num_workers": self.cpu_count,
                "pin_memory": True,
                "persistent_workers": True,
            }
        dataset = ImageFolder(directory, transform)
        return DataLoader(dataset, self.config.batch_size, **loader_options)


def _create_augmentations(config: TrainingConfig) -> list[v2.Transform]:
    if config.zoom > 1:
        transforms = [v2.RandomResizedCrop(config.image_size, (config.zoom**-2, 1), (1, 1))]
    else:
        transforms = [v2.Resize(config.decode_spec.size), v2.RandomCrop(config.image_size)]
    transforms.append(v2.RandomHorizontalFlip())
    if config.flips == "all":
        transforms.append(v2.RandomVerticalFlip())
    if config.jitter:
        transforms.append(v2.ColorJitter(config.jitter, config.jitter, config.jitter))
    return transforms


def _move_to_device(batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
    return images.contiguous(memory_format=torch.channels_last), labels
