"""The immutable input of one training run, and the keys under which its files are stored."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from plantmodels.config import RunConfig
from plantmodels.networks.registry import get_paper_hyperparameters
from tasks.runs.migrations import get_format_1_file_stem

# Stored in flow state and in MLflow's `stage` tag. "confirm" is a sweep's finalist stage.
Stage = Literal["search", "confirm", "single", "study"]


@dataclass(frozen=True)
class WarmStart:
    """The registered model whose weights a run starts from."""

    model_version: str
    model_key: str  # in the artifact store
    dataset_version: str  # on which that model was trained
    interpolation_weight: float  # of the initial weights in the final weights


@dataclass(frozen=True)
class Teacher:
    """The registered model that a run is distilled from."""

    model_version: str
    model_key: str  # in the artifact store
    unlabeled_key: str = ""  # of an array of decoded images, if there are any
    unlabeled_hash: str = ""  # identifies those images


@dataclass(frozen=True)
class RunSpec:
    """Everything that a worker needs to train one run."""

    stage: Stage
    config: RunConfig
    dataset_version: str
    flow_key: str = ""  # the flow's directory in the artifact store
    deadline: float = math.inf  # Unix time
    trial_number: int = 0  # from 1; a finalist has the number of its trial
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # chosen by the search
    warm_start: WarmStart | None = None
    teacher: Teacher | None = None
    label: str = ""  # a study's name for the run
    code_hash: str = ""  # set for a study's runs: invalidates the run cache when the code changes
    has_format_1_paths: bool = False  # the flow was started with state format 1
    has_trial_seeds: bool = False  # each trial has its own seed; unset in sweeps before 0.9.0
    is_head_only: bool = False  # a trial that trains EA-HFA's head without the other members

    @cached_property
    def run_key(self) -> str:
        """A content hash of the run's inputs, which names its state, checkpoint and model."""
        identity: dict[str, Any] = {
            "stage": self.stage,
            "config": self.config.to_identity_dict(),
            "dataset_version": self.dataset_version,
            "warm_start": self.warm_start.model_version if self.warm_start else None,
            "code_hash": self.code_hash,
        }
        if self.teacher:
            identity["teacher"] = [self.teacher.model_version, self.teacher.unlabeled_hash]
        if self.is_head_only:
            identity["is_head_only"] = True
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:20]

    @property
    def file_stem(self) -> str:
        """The name of the run's files within its flow."""
        if self.has_format_1_paths:
            return get_format_1_file_stem(self.stage, self.config, self.trial_number)
        return self.run_key

    @property
    def has_shared_checkpoint(self) -> bool:
        """Whether the checkpoint outlives the flow, so that repeating the command resumes it."""
        return self.stage in ("single", "study")

    @property
    def checkpoint_key(self) -> str:
        """The checkpoint's key in the artifact store."""
        key = f"checkpoints/{self.file_stem}.safetensors"
        return key if self.has_shared_checkpoint else f"{self.flow_key}/{key}"

    @property
    def model_key(self) -> str:
        """The saved model's key in the artifact store. A search trial saves no model."""
        if self.stage == "study":
            return f"studies/{self.run_key}/model"
        return f"{self.flow_key}/models/{self.file_stem}"

    @property
    def trial_name(self) -> str:
        """The display name without the seed, such as `ea-hfa #3`."""
        network = self.config.network
        return f"{network} #{self.trial_number}" if self.trial_number else network

    @property
    def name(self) -> str:
        """The display name, which is unique within a flow."""
        if self.stage == "confirm":
            return f"{self.trial_name} seed {self.config.training.seed}"
        return self.label or self.trial_name

    @property
    def is_paper_baseline(self) -> bool:
        """Whether this is a first trial with the published hyperparameters, or its finalist."""
        published = get_paper_hyperparameters(self.config.network)
        if self.trial_number != 1 or not published:
            return False
        return published.items() <= self.config.to_flat_dict().items()

    def create_trial(self, trial_number: int, hyperparameters: dict[str, Any]) -> "RunSpec":
        """Return a copy of this spec with `hyperparameters` applied to its config.

        Under one seed for all trials, a hyperparameter that changes a layer's shape would select
        the initial weights too, and their noise would pass for its effect.
        """
        seed = self.config.training.seed + (trial_number - 1 if self.has_trial_seeds else 0)
        return replace(
            self,
            config=self.config.apply_overrides(**hyperparameters, seed=seed),
            trial_number=trial_number,
            hyperparameters=hyperparameters,
        )
