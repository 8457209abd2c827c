"""Train, benchmark, calibrate and evaluate on one device, in the driver or in a Ray worker.

A worker talks only to the driver and the artifact store, never to MLflow, Prefect or DVC.
"""

import resource
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import timm  # noqa: F401 (imported now, so that it counts toward the worker's start-up time)
import torch

from plantmodels.common.errors import DISK_FULL_MESSAGE, InfrastructureError, is_disk_full
from plantmodels.common.hardware import get_device_name, uses_bf16
from plantmodels.data.cache import PixelCache
from plantmodels.data.manifest import Manifest
from plantmodels.evaluation.evaluators import Evaluator
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.training.data import load_training_data
from plantmodels.training.distillation import add_teacher_targets
from plantmodels.training.distributed import DistributedContext, RankLostError
from plantmodels.training.features import compute_frozen_embeddings
from plantmodels.training.inputs import TrainingData
from plantmodels.training.interleaving import InterleavedRun, InterleavingCallback
from plantmodels.training.throughput import measure_throughput
from plantmodels.training.trainer import Trainer, TrainingCallback
from tasks.common.retry_queue import RetryQueue
from tasks.execution.devices import USABLE_GPU_MEMORY_FRACTION
from tasks.execution.messages import RunReport, TrainingRequest
from tasks.execution.network_environment import validate_network_code
from tasks.planning.estimator import BenchmarkResult
from tasks.runs.result import RunResult, name_label_sets
from tasks.runs.run_cache import save_cached_result
from tasks.runs.spec import RunSpec, Teacher
from tasks.storage.artifact_store import ArtifactStore

MIN_REPORT_INTERVAL_SECONDS = 2.0


def train_run(
    request: TrainingRequest,
    artifact_store: ArtifactStore,
    open_trainer: Callable[[], AbstractContextManager[Trainer]],
    send_report: Callable[[RunReport], None],
    report_interval_seconds: float = MIN_REPORT_INTERVAL_SECONDS,
    interleaved_run: InterleavedRun | None = None,
) -> RunReport:
    """Train `request.spec`, store its model, and return the final report.

    The run's own errors are returned in the report. An exception means that a new worker process
    may succeed, so the caller restarts the run.

    Args:
        open_trainer: Yields the trainer of rank 0, with any other ranks running.
        send_report: Receives each report but the final one. It may raise to stop the run.
        interleaved_run: Is given if other runs share this process. They proceed between steps,
            and during this run's transfers.
    """
    spec = request.spec
    release_lock = interleaved_run.release_lock if interleaved_run else nullcontext
    try:
        with (
            artifact_store.open_local_path(spec.checkpoint_key) as checkpoint_path,
            closing(RetryQueue()) as upload_queue,
            open_trainer() as trainer,
        ):
            # A first attempt must be able to start while the store is unreachable.
            if request.is_restart or spec.has_shared_checkpoint:
                with release_lock():
                    artifact_store.download(spec.checkpoint_key, checkpoint_path)
            upload = partial(
                artifact_store.upload, spec.checkpoint_key, checkpoint_path, retry=False
            )
            callback: TrainingCallback = _ReportingCallback(
                trainer, send_report, report_interval_seconds, upload_queue, upload
            )
            if interleaved_run:
                callback = InterleavingCallback(interleaved_run, callback)
            model = trainer.fit(
                callback,
                checkpoint_path,
                time_limit_seconds=spec.deadline - time.time(),
            )
        if spec.stage != "search":  # the best trials are trained again as finalists
            _save_model(model, artifact_store, spec.model_key, release_lock)
        if spec.stage == "study":
            _cache_result(spec, trainer, artifact_store)
        return _create_epoch_report(trainer, progress=1.0)
    except RankLostError:
        raise
    except Exception as error:
        return create_failure_report(error)


def create_trainer(
    device: torch.device,
    artifact_store: ArtifactStore,
    spec: RunSpec,
    distributed: DistributedContext | None = None,
) -> Trainer:
    """Load the data of `spec`, and its warm-start model if it has one, and build its trainer."""
    validate_network_code(spec.config)
    pixel_cache = artifact_store.open_dataset(spec.dataset_version)
    warm_start = spec.warm_start
    data = load_training_data(
        pixel_cache,
        spec.dataset_version,
        spec.config.training,
        warm_start.dataset_version if warm_start else None,
    )
    if spec.teacher:
        labeled_count = len(data.train)
        data = _add_teacher(data, spec, spec.teacher, artifact_store, pixel_cache, device)
        training = spec.config.training.spread_passes(labeled_count / len(data.train))
        return Trainer(
            replace(spec.config, training=training), data, device, distributed=distributed
        )
    if warm_start is None:
        return Trainer(
            spec.config, data, device, distributed=distributed, is_head_only=spec.is_head_only
        )
    model = _load_model(artifact_store, warm_start.model_key, torch.device("cpu"))
    model = _rename_classes(model, pixel_cache.store.load_manifest(spec.dataset_version))
    return Trainer(spec.config, data, device, model, warm_start.interpolation_weight, distributed)


def extract_feature_shard(
    device: torch.device, artifact_store: ArtifactStore, spec: RunSpec, shard: slice
) -> None:
    """Cache the frozen features of `spec` for the records `shard` of its dataset version."""
    trainer = create_trainer(device, artifact_store, spec)
    _cache_features(trainer, artifact_store, spec.dataset_version, shard)


def benchmark_run(
    device: torch.device, artifact_store: ArtifactStore, spec: RunSpec
) -> BenchmarkResult:
    """Measure the throughput and memory of `spec`. The executor fills in `startup_seconds`.

    This also downloads the pretrained weights, decodes the images and extracts their frozen
    features, before any trial is timed. For a head-only `spec`, it measures the ensemble too.
    """
    trainer = create_trainer(device, artifact_store, replace(spec, is_head_only=False))
    _cache_features(trainer, artifact_store, spec.dataset_version, slice(None))
    throughput = measure_throughput(trainer)
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak_rss if sys.platform == "darwin" else peak_rss * 1024
    gpu_memory_fraction = 0.0
    if device.type == "cuda":
        usable_bytes = USABLE_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]
        gpu_memory_fraction = torch.cuda.max_memory_allocated() / usable_bytes
    head_throughput = None
    if spec.is_head_only:
        del trainer
        head_throughput = measure_throughput(create_trainer(device, artifact_store, spec))
    return BenchmarkResult(throughput, 0.0, peak_bytes, gpu_memory_fraction, head_throughput)


def evaluate_model(
    device: torch.device,
    artifact_store: ArtifactStore,
    evaluator: Evaluator,
    model_key: str,
    dataset_version: str,
) -> Any:
    """Return the result of `evaluator` for the stored model `model_key`."""
    pixel_cache = artifact_store.open_dataset(dataset_version)
    model = _load_model(artifact_store, model_key, device)
    model = model.attach_feature_cache(pixel_cache.feature_directory)
    return evaluator(model, pixel_cache, pixel_cache.store.load_manifest(dataset_version))


def calibrate_model(
    device: torch.device,
    artifact_store: ArtifactStore,
    model_key: str,
    dataset_version: str,
    calibrate: Evaluator,
) -> None:
    """Replace the stored model `model_key` with the model that `calibrate` returns for it."""
    model = evaluate_model(device, artifact_store, calibrate, model_key, dataset_version)
    _save_model(model, artifact_store, model_key)


def _cache_features(
    trainer: Trainer, artifact_store: ArtifactStore, dataset_version: str, shard: slice
) -> None:
    model = trainer.model
    if model.feature_cache:
        pixel_cache = artifact_store.open_dataset(dataset_version)
        records = pixel_cache.store.load_manifest(dataset_version).records
        compute_frozen_embeddings(model, pixel_cache.load_pixels(records, model.decode_spec)[shard])


def _add_teacher(
    data: TrainingData,
    spec: RunSpec,
    teacher: Teacher,
    artifact_store: ArtifactStore,
    pixel_cache: PixelCache,
    device: torch.device,
) -> TrainingData:
    model = _load_model(artifact_store, teacher.model_key, device)
    model = _rename_classes(model, pixel_cache.store.load_manifest(spec.dataset_version))
    unlabeled_pixels = []
    if teacher.unlabeled_key:
        with artifact_store.open_local_path(teacher.unlabeled_key) as path:
            artifact_store.download(teacher.unlabeled_key, path)
            unlabeled_pixels = list(np.load(path, mmap_mode="r"))
    decode_spec = spec.config.training.decode_spec
    return add_teacher_targets(data, pixel_cache, model, decode_spec, unlabeled_pixels)


def _rename_classes(model: TrainedModel, manifest: Manifest) -> TrainedModel:
    renames = manifest.class_renames
    return replace(model, classes=[renames.get(name, name) for name in model.classes])


class _ReportingCallback(TrainingCallback):
    """Reports progress to the driver, and uploads each epoch's checkpoint in the background."""

    def __init__(
        self,
        trainer: Trainer,
        send_report: Callable[[RunReport], None],
        interval_seconds: float,
        upload_queue: RetryQueue,
        upload_checkpoint: Callable[[], None],
    ) -> None:
        self._trainer = trainer
        self._send_report = send_report
        self._interval_seconds = interval_seconds
        self._upload_queue = upload_queue
        self._upload_checkpoint = upload_checkpoint
        self._last_report_time = time.monotonic()

    def on_step(self, progress: float) -> None:
        if progress < 1 and time.monotonic() - self._last_report_time > self._interval_seconds:
            self._send_report(RunReport(progress))
            self._last_report_time = time.monotonic()

    def on_epoch(self, metrics: dict[str, float], progress: float) -> None:
        if progress == 1:  # the last epoch is reported once the model is stored
            return
        report = _create_epoch_report(self._trainer, progress)
        self._send_report(replace(report, upload_error=str(self._upload_queue.last_error or "")))
        self._last_report_time = time.monotonic()
        # After the report, so that a trial that it prunes uploads nothing.
        self._upload_queue.put("checkpoint", self._upload_checkpoint)


def _create_epoch_report(trainer: Trainer, progress: float) -> RunReport:
    return RunReport(progress, list(trainer.history), trainer.val_label_sets)


def create_failure_report(error: Exception) -> RunReport:
    """Return the final report of a run that raised `error`."""
    report = RunReport(progress=0.0, error="".join(traceback.format_exception(error)))
    if is_disk_full(error):
        return replace(report, infrastructure_error=DISK_FULL_MESSAGE)
    if isinstance(error, InfrastructureError):
        return replace(report, infrastructure_error=str(error))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # raises after a CUDA error that only a new process clears
    return report


def _cache_result(spec: RunSpec, trainer: Trainer, artifact_store: ArtifactStore) -> None:
    hardware = get_device_name(trainer.device)
    if trainer.distributed.world_size > 1:
        hardware = f"{trainer.distributed.world_size} x {hardware}"
    precision = "bf16" if uses_bf16(trainer.device, spec.config.training.precision) else "float32"
    libraries = [f"{name} {metadata.version(name)}" for name in ("torch", "timm")]
    result = RunResult(
        spec,
        status="completed",
        history=trainer.history,
        val_predictions=name_label_sets(trainer.val_label_sets, trainer.data.classes),
        trained_with=", ".join([hardware, precision, *libraries]),
    )
    save_cached_result(artifact_store, result)
    with suppress(InfrastructureError):  # a leftover checkpoint only takes space
        artifact_store.delete(spec.checkpoint_key)


def _load_model(artifact_store: ArtifactStore, key: str, device: torch.device) -> TrainedModel:
    with artifact_store.open_local_path(key) as directory:
        return TrainedModel.load(artifact_store.download(key, directory), device)


def _save_model(
    model: TrainedModel,
    artifact_store: ArtifactStore,
    key: str,
    upload_context: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    with artifact_store.open_local_path(key) as directory:
        model.save(directory)
        with upload_context():
            artifact_store.upload(key, directory)
