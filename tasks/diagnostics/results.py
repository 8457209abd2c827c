"""The input and the result of a check."""

from dataclasses import dataclass
from enum import StrEnum

from tasks.common.workspace import Workspace

INNER_TIMEOUT_FRACTION = 0.75


class Status(StrEnum):
    """The outcome of a check, as printed. Only `FAILED` affects the exit status."""

    PASSED = "ok"
    WARNING = "warn"
    FAILED = "FAIL"
    SKIPPED = "skip"


@dataclass(frozen=True)
class CheckResult:
    """One line of the report.

    Attributes:
        message: What was found and, for a warning or a failure, the remedy.
        subject: The GPU or the node, if a check has a result for each.
    """

    status: Status
    message: str
    subject: str = ""


@dataclass(frozen=True)
class CheckContext:
    """The argument of each check.

    Attributes:
        workspace: None if the command runs outside a workspace.
        timeout_seconds: The runner stops a check that yields no result for this long.
    """

    workspace: Workspace | None
    timeout_seconds: float

    @property
    def inner_timeout_seconds(self) -> float:
        """The timeout for a check's ranks or nodes, which leaves it time to name the late ones."""
        return INNER_TIMEOUT_FRACTION * self.timeout_seconds


NO_WORKSPACE_RESULT = CheckResult(Status.SKIPPED, "Not in a workspace.")
NO_GPU_RESULT = CheckResult(Status.SKIPPED, "No usable GPU.")
