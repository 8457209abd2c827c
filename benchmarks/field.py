"""Measure retraining from a lab champion to a field one, with a real schedule and S3 server.

    python -m benchmarks.field tomato-lab plantdoc-field --unfamiliar DIRECTORY ...

For each split seed: train on the lab images, upload PlantDoc's tomato images to a bucket in three
batches, and let the deployment retrain. Then train without a warm start, for comparison.
"""

import argparse
import json
import os
import subprocess
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import clear_service_variables, format_set_options
from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.sources import is_image_path, read_file_bytes, walk_files
from plantmodels.evaluation.calibration import compute_calibration_error
from plantmodels.evaluation.evaluators import predict_records
from plantmodels.evaluation.label_noise import detect_label_permutations
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.inference.predictions import STATUS_OK, STATUS_UNFAMILIAR, Predictions
from plantmodels.inference.streaming import classify_images
from plantmodels.inference.torch_predictor import TorchPredictor
from plantmodels.inference.trained_model import TrainedModel
from tasks.common.workspace import Workspace
from tasks.config.schema import RetrainConfig
from tasks.datasets.state_files import LAST_POLL, read_state_file
from tasks.registry.model_registry import CHAMPION, ModelRegistry, get_verdict_tag, open_registry
from tasks.storage.store_selection import open_pixel_cache
from tests.support.s3_server import BUCKET, run_s3_server

BATCH_COUNT = 3
LABEL_NOISE_SAMPLE_COUNT = 50
UPLOAD_THREAD_COUNT = 8
CPU_COUNT = os.cpu_count() or 1
BASE_PORTS = {"prefect": 4300, "mlflow": 5100}  # the seed is added
PLANTLAB_EXECUTABLE = Path(sysconfig.get_path("scripts"), "plantlab")
LAB_VERSION = "1"
EVALUATION_SPLITS = {"test": ["test"], "gate+test": ["gate", "test"]}


class FieldExperiment:
    """The experiment for one split seed, in a workspace of its own."""

    def __init__(self, seed: int, options: argparse.Namespace, s3_client: Any) -> None:
        self.seed = seed
        self.options = options
        self.s3_client = s3_client
        self.workspace = Workspace.create(options.output_directory / f"seed-{seed}")
        self._write_params()

    def run_experiment(self) -> None:
        """Train and retrain, and print one line of JSON for each model version of interest."""
        train_options = format_set_options(*self.options.set)
        self._run_plantlab("train", "--data", self.options.lab.resolve(), *train_options)
        registry = open_registry(self.workspace)
        port_options = [f"--{name}-port={port + self.seed}" for name, port in BASE_PORTS.items()]
        self._run_plantlab("up", *port_options)
        try:
            self._retrain_on_field_images(registry)
        finally:
            self._run_plantlab("down")
        champion = registry.get_aliases()[CHAMPION]
        for version in sorted({LAB_VERSION, champion, get_latest_version(registry)}):
            self._report_version(registry, version, champion)
        if not self.options.warm_only:
            self._run_plantlab("train", *train_options)
            self._report_version(registry, get_latest_version(registry), champion)

    def _write_params(self) -> None:
        cpus_per_trial = max(1, CPU_COUNT // self.options.concurrency)
        replacements = {
            "min_photos: 50": "min_photos: 150",  # or a poll could ingest part of a batch
            "preset: default": f"preset: {self.options.preset}",
            "trial_share:": f"cpus_per_trial: {cpus_per_trial}\n  trial_share:",
            "seed: 0}": f"seed: {self.seed}}}",
            '"0 * * * *"': '"* * * * *"',
            "inbox: inbox": f"inbox: s3://{BUCKET}/{self.seed}\n  settle: 5s",
            "mode: warm": f"share: {self.options.share}\n  mode: warm",
        }
        text = self.workspace.params_path.read_text()
        for old_text, new_text in replacements.items():
            if old_text not in text:
                raise SystemExit(f"params.yaml has no {old_text!r}; update benchmarks/field.py.")
            text = text.replace(old_text, new_text, 1)
        self.workspace.params_path.write_text(text)

    def _run_plantlab(self, *arguments: object) -> None:
        command = [str(PLANTLAB_EXECUTABLE), *map(str, arguments)]
        with (self.workspace.root / "log.txt").open("a") as log:
            subprocess.run(command, cwd=self.workspace.root, stdout=log, stderr=log, check=True)

    def _retrain_on_field_images(self, registry: ModelRegistry) -> None:
        """Upload the batches one by one, and wait for the model of the last dataset version."""
        store = open_pixel_cache(self.workspace).store
        image_paths = sorted(self.options.field.glob("Tomato*/*"))
        shuffled_indices = np.random.default_rng(0).permutation(len(image_paths))

        def upload_batch(batch_index: int) -> None:
            batch_indices = shuffled_indices[batch_index::BATCH_COUNT]
            self._upload_images([image_paths[index] for index in batch_indices])
            # The lab images are the first dataset version.
            self._wait_until(lambda: len(store.read_history()) > batch_index + 1)

        def is_model_current() -> bool:
            dataset_version = registry.list_versions()[-1].tags["dataset_version"]
            return dataset_version == store.read_history()[-1]["id"]

        for batch_index in range(BATCH_COUNT):
            upload_batch(batch_index)
        self._wait_until(is_model_current)
        self._wait_until(lambda: registry.list_versions()[-1].description)  # the model card

    def _wait_until(self, predicate: Callable[[], object]) -> None:
        while not predicate():
            last_poll = read_state_file(self.workspace, LAST_POLL)
            if last_poll.get("outcome") in ("failed", "held"):
                raise SystemExit(f"Retraining stopped for seed {self.seed}: {last_poll}")
            time.sleep(1)

    def _upload_images(self, image_paths: list[Path]) -> None:
        def upload_image(path: Path) -> None:
            key = f"{self.seed}/{path.parent.name}/{path.name}"
            self.s3_client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())

        with ThreadPoolExecutor(UPLOAD_THREAD_COUNT) as pool:
            list(pool.map(upload_image, image_paths))

    def _report_version(self, registry: ModelRegistry, version: str, champion: str) -> None:
        model_version = registry.get_version(version)
        results: dict[str, object] = {
            "seed": self.seed,
            "version": version,
            "is_champion": version == champion,
            "start": "warm" if "warm_from" in model_version.tags else "afresh",
            "verdict": model_version.tags[get_verdict_tag(CHAMPION)],
            **read_durations(registry.client, str(model_version.run_id)),
        }
        cache = open_pixel_cache(self.workspace)
        model = registry.load_model(version).attach_feature_cache(cache.feature_directory)
        manifest = cache.store.load_manifest()
        for name, splits in EVALUATION_SPLITS.items():
            for domain in sorted(manifest.domains):
                records = [
                    record
                    for record in manifest.records
                    if record.split in splits and record.domain == domain
                ]
                results[f"{name} {domain}"] = evaluate_records(model, cache, records)
        if version in (LAB_VERSION, champion):
            for directory in self.options.unfamiliar:
                results[directory.name] = evaluate_ood_directory(model, directory)
        if version == LAB_VERSION:
            records = [record for record in manifest.records if record.domain == "field"]
            labels = np.array([record.label for record in records])
            predictions = predict_records(model, cache, records)
            results["batches held"] = measure_hold_rates(labels, predictions)
        print(json.dumps(results), flush=True)


def get_latest_version(registry: ModelRegistry) -> str:
    """Return the number of the most recently registered model version."""
    return str(registry.list_versions()[-1].version)


def read_durations(mlflow_client: Any, run_id: str) -> dict[str, float]:
    """Return the seconds that the run `run_id` spent training, and those of its whole flow."""

    def read_curve(key: str) -> list[float]:
        metrics = mlflow_client.get_metric_history(run_id, key)
        return [metric.value for metric in sorted(metrics, key=lambda metric: metric.step)]

    parent_run_id = mlflow_client.get_run(run_id).data.tags["mlflow.parentRunId"]
    parent = mlflow_client.get_run(parent_run_id).info
    images_per_epoch = np.diff([0, *read_curve("photos_seen")])
    epoch_seconds = images_per_epoch / read_curve("photos_per_second")
    return {
        "training_seconds": round(float(epoch_seconds.sum()), 1),
        "flow_seconds": round((parent.end_time - parent.start_time) / 1000),
    }


def evaluate_records(
    model: TrainedModel, cache: PixelCache, records: list[ImageRecord]
) -> dict[str, object]:
    """Return the accuracy, calibration error and status fractions of `model` on `records`."""
    predictions = predict_records(model, cache, records)
    evaluation = EvaluationResult.from_predictions(records, predictions)
    is_correct = evaluation.is_correct
    calibration_error = compute_calibration_error(predictions.confidences, is_correct)
    return {
        "photos": len(records),
        "accuracy": round(is_correct.mean(), 4),
        "interval": np.round(evaluation.compute_accuracy_interval(), 3).tolist(),
        "calibration_error": round(calibration_error, 3),
        **compute_status_fractions(predictions.statuses),
    }


def evaluate_ood_directory(model: TrainedModel, directory: Path) -> dict[str, object]:
    """Return the status fractions of `model` on the out-of-distribution images in `directory`."""
    image_paths = [path for path in walk_files(directory) if is_image_path(path.name)]
    results = classify_images(TorchPredictor(model), image_paths, read_file_bytes)
    statuses = np.array([result.status for _, result in results])
    return {"photos": len(image_paths), **compute_status_fractions(statuses)}


def measure_hold_rates(labels: np.ndarray, predictions: Predictions) -> dict[str, float]:
    """Return how often a random batch is held, with correct labels and with three permutations."""
    rng = np.random.default_rng(0)
    classes, class_indices = np.unique(labels, return_inverse=True)
    is_held = defaultdict(list)
    for _ in range(LABEL_NOISE_SAMPLE_COUNT):
        batch_indices = rng.permutation(len(labels))[::BATCH_COUNT]
        swapped_pair = rng.choice(len(classes), 2, replace=False)
        swapped_classes = classes.copy()
        swapped_classes[swapped_pair] = classes[swapped_pair[::-1]]
        permutations = {
            "sound": classes,
            "one pair": swapped_classes,
            "shuffled": rng.permutation(classes),
            "off by one": np.roll(classes, 1),
        }
        batch_predictions = predictions.select_rows(batch_indices)
        for name, permuted_classes in permutations.items():
            batch_labels = permuted_classes[class_indices[batch_indices]]
            is_held[name].append(bool(detect_label_permutations(batch_labels, batch_predictions)))
    return {name: float(np.mean(outcomes)) for name, outcomes in is_held.items()}


def compute_status_fractions(statuses: np.ndarray) -> dict[str, float]:
    """Return the fractions of `statuses` that are `ok` and `unfamiliar`."""
    return {
        status: round(float(np.mean(statuses == status)), 3)
        for status in (STATUS_OK, STATUS_UNFAMILIAR)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path)
    parser.add_argument("field", type=Path)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--unfamiliar",
        type=Path,
        nargs="*",
        default=[],
        help="directories of out-of-distribution images",
    )
    parser.add_argument("--set", action="append", default=[], help="overrides for `train`")
    parser.add_argument("--share", type=float, default=RetrainConfig.share)
    parser.add_argument(
        "--at-once", dest="concurrency", type=int, default=1, help="seeds to run concurrently"
    )
    parser.add_argument("--warm-only", action="store_true", help="skip the final `train`")
    parser.add_argument(
        "--folder", dest="output_directory", type=Path, help="keep the workspaces here"
    )
    options = parser.parse_args()
    clear_service_variables()
    torch.set_num_threads(max(1, CPU_COUNT // options.concurrency))
    with tempfile.TemporaryDirectory() as temporary_directory, run_s3_server() as s3_client:
        options.output_directory = options.output_directory or Path(temporary_directory)

        def run_seed(seed: int) -> None:
            FieldExperiment(seed, options, s3_client).run_experiment()

        with ThreadPoolExecutor(options.concurrency) as pool:
            list(pool.map(run_seed, options.seeds))


if __name__ == "__main__":
    main()
