"""The training loop. It is independent of the orchestration, and reports through a callback."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plantmodels.common.errors import PlantlabError
from plantmodels.common.gpu_memory import retry_on_out_of_memory
from plantmodels.common.hardware import (
    create_autocast,
    get_default_micro_batch_size,
    select_device,
)
from plantmodels.config import IMAGE_SIZE_STEP, RunConfig, TrainingConfig
from plantmodels.data.augmentation import (
    augment_batch,
    sample_augmentation_parameters,
    transform_feature_maps,
)
from plantmodels.data.image_dataset import generate_shuffled_batches
from plantmodels.data.preprocessing import Preprocessing
from plantmodels.evaluation.label_rule_fitting import find_combinable_classes, fit_label_rule
from plantmodels.evaluation.metrics import compute_label_set_metrics
from plantmodels.inference.trained_model import TrainedModel, move_to_device
from plantmodels.kernels.selection import select_training_kernels
from plantmodels.networks.base import Network
from plantmodels.networks.criterion import to_probabilities
from plantmodels.networks.ea_hfa.transformer_head import TransformerHead
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from plantmodels.networks.registry import create_model
from plantmodels.training.batch_loader import BatchLoader
from plantmodels.training.checkpoint import History, load_checkpoint, save_checkpoint
from plantmodels.training.cuda_graphs import (
    CUDAGraphCaller,
    CUDAGraphStepRunner,
    EagerStepRunner,
    Losses,
)
from plantmodels.training.distributed import DistributedContext
from plantmodels.training.ensemble import select_linear_probe, weight_members
from plantmodels.training.features import load_probe_inputs
from plantmodels.training.head_trials import create_transformer_head
from plantmodels.training.inputs import TrainingData
from plantmodels.training.objective import create_criterion, mix_batch
from plantmodels.training.optimizer import create_optimizer, set_learning_rates
from plantmodels.training.random_state import preserve_random_state, seed_default_generators
from plantmodels.training.schedule import Schedule
from plantmodels.training.student import Student
from plantmodels.training.warm_start import interpolate_weights, resize_classifier_head

MIN_MICRO_BATCH_SIZE = 2  # batch norm needs two images
MIN_LIKELIHOOD = 1e-12  # keeps the validation loss finite
# Before the last epoch, tuned blocks are validated on every so many patches. The stride is coprime
# with the usual grid sizes, so that it samples every row and column.
INTERMEDIATE_PATCH_STRIDE = 5


class TrainingCallback:
    """Receives a run's progress, from 0 to 1. An exception from a method stops the run."""

    def on_step(self, progress: float) -> None:
        """Handle the end of an optimizer step."""

    def on_steps_queued(self) -> None:
        """Handle the end of an epoch's steps, before the host waits for the device to run them."""

    def on_epoch(self, metrics: dict[str, float], progress: float) -> None:
        """Handle the end of an epoch, after its validation and checkpoint."""


class Trainer:
    """Trains one network. Neither the constructor nor `fit` changes torch's global random state."""

    def __init__(
        self,
        config: RunConfig,
        data: TrainingData,
        device: torch.device | None = None,
        initial_model: TrainedModel | None = None,
        initial_weight_fraction: float = 0.0,
        distributed: DistributedContext | None = None,
        is_head_only: bool = False,
    ) -> None:
        """Create the network and its optimizer.

        Args:
            config: The network's and the training's settings.
            data: The training and validation images, decoded to `config.training.decode_spec`.
            device: By default, the first usable GPU, or the CPU.
            initial_model: The model to warm-start from. It has the same network settings.
            initial_weight_fraction: The weight of `initial_model` in the final interpolation. It
                is ignored if the classes differ, since that model cannot predict a new one.
            distributed: For data-parallel training. Every rank creates the same trainer, and
                processes its slice of each batch.
            is_head_only: Train only the head of an EA-HFA that has a `transformer`. The model
                cannot be saved.
        """
        self.config = config
        self.training_config = config.training
        self.data = data
        self.device = device or select_device()
        self.distributed = distributed or DistributedContext()
        self.training_config.validate_world_size(self.distributed.world_size)
        self.initial_model = initial_model
        has_same_classes = initial_model is not None and initial_model.classes == data.classes
        self.initial_weight_fraction = initial_weight_fraction if has_same_classes else 0.0

        seed = self.training_config.seed
        self.augmentation_generator = torch.Generator(self.device).manual_seed(seed)
        with preserve_random_state(self.device):
            seed_default_generators(self.device, seed)
            self.model = self._create_model(is_head_only)
            self.network = self._wrap_network()
        if data.feature_directory:
            precision = self.training_config.precision
            self.model = self.model.attach_feature_cache(data.feature_directory, precision)
        self._freeze_parameters()
        self.kernel_patcher = select_training_kernels(
            self.network, self.training_config, self.device
        )
        self.train_loader = BatchLoader(data.train, self.model)
        self.augmentation_loader = BatchLoader(data.high_resolution_train or data.train, self.model)
        self.val_loader = BatchLoader(data.val, self.model)
        self.augmentation_caller = CUDAGraphCaller(
            is_enabled=self.device.type == "cuda" and self.training_config.gpu_fast_paths
        )
        self.criterion = create_criterion(self.training_config, data, self.device)
        self.optimizer = create_optimizer(self.network, self.training_config, self.device)
        runner_class = CUDAGraphStepRunner if self.device.type == "cuda" else EagerStepRunner
        self.step_runner = runner_class(self.network, self.optimizer)
        augmented_size = _get_augmented_image_size(self.network, self.training_config)
        self.resizing_config = replace(self.training_config, image_size=augmented_size)
        self.micro_batch_size = self.training_config.micro_batch or get_default_micro_batch_size(
            self.device, augmented_size
        )
        self.history: History = []
        self.val_predictions = np.empty(0, dtype=np.int64)  # the most probable class of each image
        self.val_label_sets: list[list[int]] = []  # all the classes that are reported for each

    def fit(
        self,
        callback: TrainingCallback | None = None,
        checkpoint_path: Path | None = None,
        time_limit_seconds: float = math.inf,
    ) -> TrainedModel:
        """Train to the end of the schedule, and return the model.

        Args:
            callback: Notified after each step and each epoch.
            checkpoint_path: Resumed from if it exists, and written after each epoch but the last.
            time_limit_seconds: A run that would exceed it compresses the rest of its schedule, so
                that its learning rate still anneals. Any other run is unaffected by the clock. It
                excludes feature extraction, which on a new node could use up all of it.

        Raises:
            PlantlabError: The loss is not finite, or the checkpoint is another run's.
        """
        callback = callback or TrainingCallback()
        self.fit_probe()
        self.preload_data()
        self.distributed.broadcast_tensors(list(self.network.parameters()))
        if checkpoint_path:
            self._resume_from_checkpoint(checkpoint_path)
        steps_per_epoch = self.training_config.count_steps_per_epoch(len(self.data.train))
        schedule = Schedule(
            total_steps=steps_per_epoch * self.training_config.epochs,
            completed_steps=steps_per_epoch * len(self.history),
            time_limit_seconds=time_limit_seconds,
            distributed=self.distributed,
        )
        batches = self._generate_batches(schedule.completed_steps)
        with preserve_random_state(self.device):
            while not schedule.is_finished:
                metrics = self._run_epoch(schedule, steps_per_epoch, batches, callback)
                self.history.append(metrics)
                if checkpoint_path and not schedule.is_finished and self.distributed.rank == 0:
                    self._save_checkpoint(checkpoint_path)
                callback.on_epoch(metrics, schedule.progress)
        return self.model

    def fit_probe(self) -> None:
        """Fit the network's linear probe, if it has one. `fit` begins with this."""
        if isinstance(self.network, TransformerEAHFA):
            train, val = load_probe_inputs(self.model, self.data, self.training_config.seed)
            select_linear_probe(self.network.probe, train, val, self.criterion.class_weights)

    def preload_data(self) -> None:
        """Copy the data to a GPU, as far as it fits. `fit` begins with this."""
        self.augmentation_loader.preload_pixels()
        if self.training_config.gpu_fast_paths:
            self.train_loader.preload_features()
            self.val_loader.preload_pixels()
            self.val_loader.preload_features()

    def train_step(self, indices: np.ndarray, progress: float) -> Losses:
        """Run one optimizer step on the training images at `indices`, at `progress` (0 to 1).

        Returns this rank's part of the batch's losses. They stay on the device, so that the host
        does not synchronize with it.
        """
        if not self.model.network.training:
            self.network.train()
        set_learning_rates(self.optimizer, self.training_config.get_lr_scale(progress))
        images, labels, *features = self._load_local_batch(indices, progress)
        progress_tensor = torch.full((), progress, dtype=torch.float64, device=self.device)

        def compute_gradients(micro_batch_size: int) -> Losses:
            forward_backward = partial(self._accumulate_gradients, micro_batch_size, len(indices))
            graph_key = (micro_batch_size, images.shape)
            return self.step_runner.compute_gradients(
                forward_backward, graph_key, images, labels, progress_tensor, *features
            )

        requested_size = min(self.micro_batch_size, len(images))
        losses, actual_size = retry_on_out_of_memory(
            compute_gradients, requested_size, min_batch_size=MIN_MICRO_BATCH_SIZE
        )
        if actual_size < requested_size:
            self.micro_batch_size = actual_size
        self.distributed.all_reduce_sum(self.step_runner.get_gradients())
        self.step_runner.update_parameters()
        return losses

    def predict_member_logits(self, indices: np.ndarray, progress: float) -> Tensor:
        """Return the logits (N, members, classes) of the validation images at `indices`.

        They are at the size and precision of `progress`. A network that is not an ensemble is its
        only member.
        """
        image_size = self._get_image_size(progress)
        patch_stride = 1 if progress == 1 else INTERMEDIATE_PATCH_STRIDE

        def predict_batch(rows: slice) -> tuple[Tensor]:
            images = self.model.preprocessing(self.val_loader.load_pixels(indices[rows]))
            images = F.interpolate(images, image_size, mode="nearest-exact")
            if not isinstance(self.network, TransformerHead):
                return (self.network(images)[:, None].float(),)
            features = self.val_loader.load_features(indices[rows])
            if not isinstance(self.network, TransformerEAHFA):
                return (self.network(images, features)[:, None].float(),)
            outputs = self.network.compute_outputs(images, features, patch_stride)
            member_logits = outputs.member_logits
            assert member_logits is not None
            return (member_logits,)

        with create_autocast(self.device, self.training_config.precision):
            (member_logits,) = self.model.map_slices(predict_batch, len(indices))
        return member_logits

    def validate(self, progress: float = 1.0) -> dict[str, float]:
        """Return the `val_*` metrics at the image size of `progress`, and set `val_predictions`.

        An ensemble's member weights, and a multi-label model's `LabelRule`, are fitted first.
        """
        labels = self.data.val.targets
        class_count = len(self.data.classes)
        local_slice = self.distributed.local_slice
        local_indices = np.arange(len(labels))[local_slice]
        member_logits = torch.zeros(len(labels), len(self.network.member_names), class_count)
        if len(local_indices) > 0:
            member_logits[local_slice] = self.predict_member_logits(local_indices, progress)
        self.distributed.all_reduce_sum([member_logits])
        logits = member_logits[:, 0]
        member_metrics: dict[str, float] = {}
        if isinstance(self.network, TransformerEAHFA):
            logits, member_metrics = weight_members(self.network, member_logits, labels)
        probabilities = logits.softmax(dim=1).numpy()
        self.val_predictions = probabilities.argmax(axis=1)

        targets = to_probabilities(torch.from_numpy(labels), class_count).numpy()
        loss = float(-(targets * np.log(probabilities.clip(MIN_LIKELIHOOD))).sum(axis=1).mean())
        is_predicted = self.val_predictions[:, None] == np.arange(class_count)
        train_probabilities = self.data.train.label_probabilities
        if train_probabilities is not None:
            class_indices = find_combinable_classes(train_probabilities)
            label_rule = fit_label_rule(class_indices, probabilities, targets)
            self.model = replace(self.model, label_rule=label_rule)
            is_predicted = label_rule.select_labels(probabilities)
        self.val_label_sets = [np.flatnonzero(row).tolist() for row in is_predicted]
        metrics = compute_label_set_metrics(targets > 0, is_predicted)
        metrics |= {"loss": loss} | member_metrics
        return {f"val_{name}": value for name, value in metrics.items()}

    def _create_model(self, is_head_only: bool) -> TrainedModel:
        classes = self.data.classes
        image_size = self.training_config.image_size
        network_settings = vars(self.config.model)
        if self.initial_model:
            network = resize_classifier_head(self.initial_model, classes)
            preprocessing = self.initial_model.preprocessing
        else:
            if is_head_only:
                network = create_transformer_head(self.config, len(classes))
            else:
                network = create_model(
                    self.config.network, len(classes), image_size=image_size, **network_settings
                )
            mean = network.input_mean
            std = network.input_std
            if self.training_config.normalize == "dataset":
                mean, std = self.data.train.compute_channel_statistics()
            preprocessing = Preprocessing(self.training_config.decode_spec, image_size, mean, std)
        network = move_to_device(network, self.device)
        return TrainedModel(self.config.network, network_settings, classes, preprocessing, network)

    def _wrap_network(self) -> Network:
        """Return the module to train: the model's network, or with a teacher its `Student`."""
        if self.data.teacher_targets is None:
            return self.model.network
        pixels = BatchLoader(self.data.train, self.model).load_pixels(np.arange(1))
        map_shape = self.data.teacher_targets.maps.shape[1:]
        return Student(self.model.network, self.model.preprocessing(pixels), map_shape)

    def _freeze_parameters(self) -> None:
        pretrained_parameters = list(self.network.get_pretrained_parameters())
        frozen_count = round(self.training_config.frozen * len(pretrained_parameters))
        for parameter in pretrained_parameters[:frozen_count]:
            parameter.requires_grad_(False)

    def _get_run_identity(self) -> dict[str, Any]:
        return {"data": self.data.dataset_id, **self.config.to_identity_dict()}

    def _resume_from_checkpoint(self, path: Path) -> None:
        self.distributed.broadcast_file(path)
        if path.exists():
            run_identity = self._get_run_identity()
            self.history = load_checkpoint(path, self.network, self.optimizer, run_identity)

    def _save_checkpoint(self, path: Path) -> None:
        save_checkpoint(path, self.network, self.optimizer, self._get_run_identity(), self.history)

    def _generate_batches(self, first_step: int) -> Iterator[np.ndarray]:
        """Yield the image indices of each step from `first_step` on, with oversampling."""
        config = self.training_config
        pool = np.repeat(np.arange(len(self.data.train)), self.data.oversampling_counts)
        pool_batches = generate_shuffled_batches(
            len(pool), config.batch_size, config.seed, first_step
        )
        for pool_indices in pool_batches:
            yield pool[pool_indices]

    def _run_epoch(
        self,
        schedule: Schedule,
        steps_per_epoch: int,
        batches: Iterator[np.ndarray],
        callback: TrainingCallback,
    ) -> dict[str, float]:
        """Train and validate the next epoch, and return its metrics under their stored keys."""
        config = self.training_config
        epoch = len(self.history) + 1
        start_time = time.monotonic()
        self._seed_epoch(epoch)
        step_losses = []
        while schedule.completed_steps < steps_per_epoch * epoch and not schedule.is_finished:
            last_step_progress = schedule.progress
            step_losses.append(self.train_step(next(batches), schedule.progress))
            schedule.record_step()
            callback.on_step(schedule.progress)
        callback.on_steps_queued()
        metrics = self._average_losses(step_losses)
        self._synchronize_weights()
        training_end_time = time.monotonic()

        # Validate at the size that was just trained on: the next step may use a larger one.
        validation_progress = 1.0 if schedule.is_finished else last_step_progress
        if schedule.is_finished and self.initial_model and self.initial_weight_fraction:
            interpolate_weights(self.network, self.initial_model, self.initial_weight_fraction)
        metrics |= self.validate(validation_progress)
        if not math.isfinite(metrics["train_loss"] + metrics["val_loss"]):
            raise PlantlabError(
                f"Non-finite loss in epoch {epoch} (train_loss={metrics['train_loss']:g}, "
                f"val_loss={metrics['val_loss']:g}); lower lr (currently {config.lr:g})."
            )
        image_count = len(step_losses) * config.batch_size
        return metrics | {
            "epoch": epoch,
            "lr": config.lr * config.get_lr_scale(schedule.progress),
            "image_size": self._get_image_size(validation_progress),
            "photos_seen": schedule.completed_steps * config.batch_size,
            "micro_batch": self.micro_batch_size,
            "share_of_plan": schedule.step_fraction,
            "photos_per_second": image_count / (training_end_time - start_time),
            "val_seconds": time.monotonic() - training_end_time,
        }

    def _seed_epoch(self, epoch: int) -> None:
        """Reseed from `epoch`, so that a resumed run equals an uninterrupted one.

        All ranks share the augmentation seed. Dropout has a different seed on each.
        """
        seed_sequence = np.random.SeedSequence([self.training_config.seed, epoch])
        seeds = seed_sequence.generate_state(1 + self.distributed.world_size).tolist()
        augmentation_seed, *dropout_seeds = seeds
        self.augmentation_generator.manual_seed(augmentation_seed)
        seed_default_generators(self.device, dropout_seeds[self.distributed.rank])

    def _average_losses(self, step_losses: list[Losses]) -> dict[str, float]:
        """Return the `train_*` metrics: each term's mean over the steps, summed over the ranks."""
        values_by_name = defaultdict(list)
        for losses in step_losses:
            for name, loss in losses.items():
                values_by_name[name].append(loss)
        means = {name: torch.stack(values).mean() for name, values in values_by_name.items()}
        self.distributed.all_reduce_sum(list(means.values()))
        return {f"train_{name}": mean.item() for name, mean in means.items()}

    def _synchronize_weights(self) -> None:
        """Give every rank the same network.

        Batch norm statistics are local to a rank, and different GPU models round Muon differently.
        """
        buffers = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        self.distributed.all_reduce_mean(buffers)
        self.distributed.broadcast_tensors(list(self.network.parameters()))

    def _load_local_batch(self, indices: np.ndarray, progress: float) -> list[Tensor]:
        """Return this rank's augmented, normalized images of the batch, and their labels.

        For a frozen transformer, a third tensor has the features of the images as they are. For a
        `Student`, a third and a fourth have the teacher's logits and maps.
        """
        local_slice = self.distributed.local_slice
        local_indices = indices[local_slice]
        pixels = self.augmentation_loader.load_pixels(local_indices)
        labels = self.train_loader.load_targets(local_indices)
        # Sampled for the whole batch, so that the augmentation is independent of the world size.
        parameters = sample_augmentation_parameters(len(indices), self.augmentation_generator)
        parameters = parameters[:, local_slice]
        image_size = self._get_image_size(progress)

        def augment_pixels(pixels: Tensor, parameters: Tensor) -> Tensor:
            return augment_batch(pixels, self.training_config, parameters, image_size)

        # A new micro-batch releases the step's graph, and a cuBLAS workspace that both may use.
        graph_key = (image_size, pixels.shape, self.micro_batch_size)
        images = self.augmentation_caller.call(augment_pixels, graph_key, pixels, parameters)
        batch = [self.model.preprocessing.normalize(images), labels]
        if isinstance(self.network, TransformerHead):
            batch.append(self.train_loader.load_features(local_indices))
        if self.data.teacher_targets is not None:
            logits, maps = (
                tensor[local_indices].to(self.device) for tensor in self.data.teacher_targets
            )
            batch += [logits, transform_feature_maps(maps, self.training_config, parameters)]
        if self.training_config.mixup:
            batch[1] = to_probabilities(labels, len(self.data.classes))
            rng = np.random.default_rng([self.training_config.seed, *local_indices.tolist()])
            batch = mix_batch(batch, self.training_config.mixup, rng)
        return batch

    def _accumulate_gradients(
        self,
        micro_batch_size: int,
        global_batch_size: int,
        images: Tensor,
        labels: Tensor,
        progress: Tensor,
        *features: Tensor,
    ) -> Losses:
        """Compute the contribution of `images` to the global batch's mean gradient and losses."""
        config = self.training_config
        self.optimizer.zero_grad()
        micro_batch_count = min(
            math.ceil(len(images) / micro_batch_size), len(images) // MIN_MICRO_BATCH_SIZE
        )
        micro_batches = zip(
            *(tensor.tensor_split(micro_batch_count) for tensor in (images, labels, *features)),
            strict=True,
        )
        total_losses: dict[str, Any] = defaultdict(float)
        for micro_images, micro_labels, *micro_features in micro_batches:
            with create_autocast(self.device, config.precision), self.kernel_patcher:
                losses = self.network.compute_losses(
                    micro_images, micro_labels, progress, self.criterion, *micro_features
                )
            batch_fraction = len(micro_images) / global_batch_size
            (losses["loss"] * batch_fraction).backward()
            for name, loss in losses.items():
                total_losses[name] += loss.detach() * batch_fraction
        return total_losses

    def _get_image_size(self, progress: float) -> int:
        min_size = min(self.network.min_image_size, self.resizing_config.image_size)
        return max(min_size, self.resizing_config.get_image_size(progress))


def _get_augmented_image_size(network: Network, config: TrainingConfig) -> int:
    """Return the full size of the augmented images, which a frozen transformer does not read."""
    if isinstance(network, TransformerEAHFA) and network.cnn:
        return network.cnn.image_size
    return IMAGE_SIZE_STEP if isinstance(network, TransformerHead) else config.image_size
