"""The input of the trainer, in a module that imports no dataset store."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from plantmodels.data.image_dataset import ImageDataset

UNLABELED = -1  # in place of a class index


class TeacherTargets(NamedTuple):
    """What a distilled network learns to predict for each of N training images."""

    logits: Tensor  # (N, classes)
    maps: Tensor  # (N, levels, channels, H, W), deep to shallow, in float16


@dataclass(frozen=True)
class TrainingData:
    """The decoded splits that a run may read."""

    dataset_id: str  # distinguishes this data from any other, such as a dataset version's id
    classes: list[str]
    train: ImageDataset
    val: ImageDataset
    oversampling_counts: np.ndarray | int = 1  # each training image's relative sampling frequency
    feature_directory: Path | None = None  # caches a frozen transformer's features
    high_resolution_train: ImageDataset | None = None  # `train` at a larger size, for `zoom`
    teacher_targets: TeacherTargets | None = None  # for `train`, which may then have UNLABELED
