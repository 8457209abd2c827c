"""Validated settings. The fields of each section's dataclass are its keys in `params.yaml`."""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from plantmodels.common.errors import PlantlabError
from plantmodels.common.identity import add_field
from plantmodels.common.validation import validate_range
from plantmodels.config import MIN_START_SIZE, RunConfig
from plantmodels.data.config import DataConfig
from plantmodels.evaluation.config import GateConfig
from plantmodels.networks.ea_hfa.config import HEAD_KEYS
from plantmodels.networks.registry import get_paper_hyperparameters
from tasks.config.search_space import Range, SearchSpace, get_boundary_values

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION_TERM_PATTERN = (
    r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)
CRON_FIELD_COUNT = 5


def parse_duration(text: str | None, parameter_name: str = "the budget") -> float:
    """Convert a duration such as `1h30m` to seconds. None and `none` are infinite."""
    normalized_text = "none" if text is None else text.strip().lower()
    if normalized_text == "none":
        return math.inf
    if not re.fullmatch(f"(?:{DURATION_TERM_PATTERN})+", normalized_text):
        raise PlantlabError(
            f"{parameter_name} '{normalized_text}' is not a length of time; "
            "write it like 90s, 30m, 1h30m or none."
        )
    terms = re.findall(DURATION_TERM_PATTERN, normalized_text)
    return sum(float(amount) * SECONDS_PER_UNIT[unit[0]] for amount, unit in terms)


@dataclass(frozen=True)
class SweepConfig:
    """The `sweep` section."""

    networks: tuple[str, ...] = ("ea-hfa", "pltransformer")
    budget: str | None = None
    trials: int = 16  # per network
    trial_share: float = 0.25  # a trial's duration, as a fraction of a full run's
    finalists: int = 2  # per network
    seeds: tuple[int, ...] = (42, 123, 456)
    cpus_per_trial: int | None = None
    gpus_per_trial: float | None = None
    trial_members: Literal["all", "head"] = add_field("all")  # of an EA-HFA ensemble
    trial_start_size: float = add_field(1.0)  # the largest `start_size` of a trial
    share_process: bool = add_field(False)  # runs that share a GPU train in one process

    def __post_init__(self) -> None:
        parse_duration(self.budget)
        for name in ("networks", "seeds"):
            values = getattr(self, name)
            if not values or len(set(values)) != len(values):
                raise PlantlabError(f"{name} must list one or more, each once, not {list(values)}.")
        if min(self.seeds) < 0:
            raise PlantlabError(f"seeds must be 0 or more, not {min(self.seeds)}.")
        for name in ("trials", "finalists", "cpus_per_trial"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise PlantlabError(f"{name} must be 1 or more, not {value}.")
        if not 0 < self.trial_share <= 1:
            raise PlantlabError(
                f"trial_share must be above 0, and 1 at most, not {self.trial_share}."
            )
        validate_range("trial_start_size", self.trial_start_size, MIN_START_SIZE, 1)
        gpu_count = self.gpus_per_trial or 0
        if not (0 <= gpu_count <= 1 or (gpu_count > 1 and gpu_count % 1 == 0)):
            raise PlantlabError(
                f"gpus_per_trial must be from 0 to 1, or a whole number, not {gpu_count}."
            )

    @property
    def max_finalist_runs(self) -> int:
        """The most runs in the finalist stage, over all networks and seeds."""
        return len(self.networks) * min(self.finalists, self.trials) * len(self.seeds)


@dataclass(frozen=True)
class RetrainConfig:
    """The `retrain` section."""

    schedule: str | None = None  # a cron expression
    timezone: str = "UTC"
    inbox: str = "inbox"
    domain: str = "field"
    settle: str = "60s"  # the minimum time since a file was last modified
    min_photos: int = 50
    mode: Literal["warm", "sweep"] = "warm"
    share: float = 0.16  # a warm start's duration, as a fraction of the champion's training
    keep: float = 0.3  # the champion's coefficient in the final weight interpolation
    train: dict[str, Any] = field(default_factory=dict)  # overrides of the champion's `train`

    def __post_init__(self) -> None:
        self._validate_schedule()
        if math.isinf(self.settle_seconds):
            raise PlantlabError(
                f"settle must be a length of time, such as 60s, not '{self.settle}'."
            )
        if self.min_photos < 1:
            raise PlantlabError(f"min_photos must be 1 or more, not {self.min_photos}.")
        if not 0 < self.share <= 1:
            raise PlantlabError(f"share must be above 0, and 1 at most, not {self.share}.")
        if not 0 <= self.keep < 1:
            raise PlantlabError(f"keep must be 0 or more, and below 1, not {self.keep}.")
        for name in ("inbox", "domain"):
            if not getattr(self, name).strip():
                raise PlantlabError(f"{name} is empty; give it a name, or remove the key.")

    @property
    def settle_seconds(self) -> float:
        return parse_duration(self.settle, "settle")

    def _validate_schedule(self) -> None:
        try:
            now = datetime.now(ZoneInfo(self.timezone))
        except (KeyError, ValueError, OSError) as error:
            raise PlantlabError(
                f"there is no timezone '{self.timezone}'; write it like UTC or Africa/Nairobi."
            ) from error
        if self.schedule and not _is_cron_expression(self.schedule, now):
            raise PlantlabError(
                f"the schedule '{self.schedule}' is not cron; write it like '0 2 * * *'."
            )


@dataclass(frozen=True)
class RegistryConfig:
    """The `registry` section."""

    onnx: bool = False  # store an ONNX file with each flow's winner, and let `predict` run it


@dataclass(frozen=True)
class Settings:
    """All resolved settings of one command.

    Attributes:
        name: The name of the MLflow experiment and the registered model.
        run_configs: The base configuration of each network in the sweep.
        search_spaces: The search space of each network in the sweep.
        baseline_names: The timm and custom networks that have settings, in the sweep or not.
    """

    name: str
    preset: str
    data: DataConfig
    sweep: SweepConfig
    gate: GateConfig
    retrain: RetrainConfig
    registry: RegistryConfig
    run_configs: dict[str, RunConfig]
    search_spaces: dict[str, SearchSpace]
    baseline_names: list[str]

    @property
    def min_batch_size(self) -> int:
        """The smallest batch size of any network's base configuration or search space."""
        batch_sizes = [config.training.batch_size for config in self.run_configs.values()]
        for search_space in self.search_spaces.values():
            batch_sizes += get_boundary_values(search_space.get("batch_size", ()))
        return min(batch_sizes)

    def enforce_min_steps(self, image_count: int) -> "Settings":
        """Return a copy in which each run has `min_steps` updates on `image_count` images."""
        run_configs = {
            name: replace(config, training=config.training.enforce_min_steps(image_count))
            for name, config in self.run_configs.items()
        }
        return replace(self, run_configs=run_configs)

    def has_head_only_trials(self, network: str) -> bool:
        """Return whether the trials of `network` train only the head on its frozen transformer."""
        return (
            self.sweep.trial_members == "head"
            and getattr(self.run_configs[network].model, "has_transformer", False)
            and self.search_spaces[network].keys() <= HEAD_KEYS
        )

    def get_first_trial_hyperparameters(self, network: str) -> dict[str, Any]:
        """Return the paper's values for what it tuned, and the preset's for the other keys."""
        values = self.run_configs[network].to_flat_dict() | get_paper_hyperparameters(network)
        return {key: values[key] for key in self.search_spaces[network]}

    def to_dict(self) -> dict[str, Any]:
        """Return the settings under the keys of a parent run's settings artifact."""
        return {
            "name": self.name,
            "preset": self.preset,
            "data": asdict(self.data),
            "sweep": asdict(self.sweep),
            "gate": asdict(self.gate),
            "retrain": asdict(self.retrain),
            "registry": asdict(self.registry),
            "runs": {
                name: {
                    "network": config.network,
                    "model": asdict(config.model),
                    "recipe": asdict(config.training),
                }
                for name, config in self.run_configs.items()
            },
            "spaces": {
                name: {
                    key: asdict(domain) if isinstance(domain, Range) else domain
                    for key, domain in search_space.items()
                }
                for name, search_space in self.search_spaces.items()
            },
            "baselines": self.baseline_names,
        }


def _is_cron_expression(text: str, now: datetime) -> bool:
    try:
        CronSim(text, now)
    except CronSimError:
        return False
    return len(text.split()) == CRON_FIELD_COUNT
