"""The outcome of one training run."""

from dataclasses import dataclass, field
from typing import Literal

from tasks.runs.spec import RunSpec

SELECTION_METRIC = "val_macro_f1"
STEP_FRACTION_METRIC = "share_of_plan"  # the fraction of the planned steps that were taken

RunStatus = Literal["running", "completed", "pruned", "failed"]
EpochMetrics = dict[str, float]


@dataclass
class RunResult:
    """A run's status and history. The driver updates it after each epoch."""

    spec: RunSpec
    status: RunStatus = "running"
    history: list[EpochMetrics] = field(default_factory=list)
    val_predictions: list[str | list[str]] = field(default_factory=list)  # of the last epoch
    error: str = ""  # the traceback of a failed run
    mlflow_run_id: str = ""  # set by `RunLogger`'s thread; see `RunLogger.flush`
    trained_with: str = ""  # the hardware and libraries of a cached run

    @property
    def has_ended(self) -> bool:
        """Whether the run has completed, was pruned or has failed."""
        return self.status != "running"

    @property
    def ranking_key(self) -> tuple[float, float]:
        """Higher is better: the last validation macro F1, with ties broken by the lower loss."""
        last_epoch = self.history[-1]
        return last_epoch[SELECTION_METRIC], -last_epoch["val_loss"]

    @property
    def was_cut_by_deadline(self) -> bool:
        """Whether the run compressed its schedule to end by `spec.deadline`."""
        return self.status == "completed" and self.history[-1][STEP_FRACTION_METRIC] < 1


def name_label_sets(label_sets: list[list[int]], classes: list[str]) -> list[str | list[str]]:
    """Return the stored form of each image's predicted classes: one name, or a list of several."""
    names = [[classes[index] for index in indices] for indices in label_sets]
    return [labels[0] if len(labels) == 1 else labels for labels in names]
