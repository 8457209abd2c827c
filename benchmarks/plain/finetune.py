"""Fine-tune timm's ResNet-50 for two epochs at 224 px, and print its validation accuracy.

The argument is a directory that contains `train` and `val`.
"""

import sys
from pathlib import Path

from benchmarks.plain.loop import PlainTrainer
from plantmodels.config import RunConfig, TrainingConfig
from plantmodels.networks.registry import TimmConfig

BASELINE_NETWORK = "resnet50.tv_in1k"


def main(split_directory: Path) -> None:
    config = RunConfig(BASELINE_NETWORK, TimmConfig(), TrainingConfig(epochs=2))
    trainer = PlainTrainer(config, split_directory / "train")
    epoch_metrics = list(trainer.fit(split_directory / "val"))
    print(epoch_metrics[-1]["accuracy"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
