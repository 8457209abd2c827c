"""What the driver sends to a worker to train a run, and what the worker sends back."""

from dataclasses import dataclass, field
from typing import Any

from tasks.execution.network_environment import get_network_variables
from tasks.runs.result import EpochMetrics
from tasks.runs.spec import RunSpec


@dataclass(frozen=True)
class TrainingRequest:
    """One attempt to train `spec`."""

    spec: RunSpec
    is_restart: bool = False  # an earlier attempt may have stored a checkpoint
    network_variables: dict[str, str] = field(default_factory=get_network_variables)


@dataclass(frozen=True)
class RunReport:
    """A run's progress. Between epochs `history` is empty."""

    progress: float  # from 0 to 1; it is 1 only once the model is stored
    history: list[EpochMetrics] = field(default_factory=list)  # from epoch 1, also after a restart
    val_class_indices: list[list[int]] = field(default_factory=list)  # by image, of the last epoch
    upload_error: str = ""  # why checkpoints are not reaching the artifact store
    error: str = ""  # the traceback, if the run has failed
    infrastructure_error: str = ""  # a failure that must stop the whole flow

    @property
    def is_final(self) -> bool:
        """Whether the run has completed or failed."""
        return self.progress == 1 or bool(self.error)

    def to_tune_result(self) -> dict[str, Any]:
        """Return the argument of `tune.report`, with the metrics that the scheduler reads."""
        last_epoch = self.history[-1] if self.history else {}
        return {**last_epoch, "report": self, "done": self.is_final}
