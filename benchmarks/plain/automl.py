"""Fit AutoGluon's image predictor as its tutorial does, and print its test accuracy as JSON.

The arguments are the split directory and an AutoGluon preset. This runs in AutoGluon's own
environment, so it imports nothing of plantlab.
"""

import json
import sys
import time
from pathlib import Path


def main(split_directory: str, preset: str) -> None:
    start_time = time.perf_counter()
    import pandas as pd
    from autogluon.multimodal import MultiModalPredictor

    def list_split(split: str) -> pd.DataFrame:
        paths = sorted(Path(split_directory, split).glob("*/*"))
        rows = [(str(path), path.parent.name) for path in paths]
        return pd.DataFrame(rows, columns=["image", "label"])

    predictor = MultiModalPredictor(label="label", path="autogluon-model", presets=preset)
    predictor.fit(list_split("train"), tuning_data=list_split("val"))
    seconds = time.perf_counter() - start_time
    accuracies = {
        split: predictor.evaluate(list_split(split), ["accuracy"])["accuracy"]
        for split in ("gate", "test")
    }
    print(json.dumps({"seconds": seconds, **accuracies}))


if __name__ == "__main__":
    main(*sys.argv[1:])
