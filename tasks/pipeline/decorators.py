"""The decorators of the pipeline's Prefect tasks."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import State

from plantmodels.common.errors import InfrastructureError, OutageTimeoutError, is_disk_full
from tasks.common.progress import update_progress

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

RETRY_DELAYS_SECONDS: list[float] = [2, 10, 30]
# The connection errors and timeouts of HTTP clients, as (module, class).
TRANSIENT_ERROR_CLASSES = (
    ("requests.exceptions", "ConnectionError"),
    ("requests.exceptions", "Timeout"),
    ("httpx", "TransportError"),
)


def is_transient_failure(error: BaseException) -> bool:
    """Return whether the operation that raised `error` may succeed if it is repeated later."""
    if is_disk_full(error) or isinstance(error, OutageTimeoutError):
        return False
    if isinstance(error, InfrastructureError | ConnectionError | TimeoutError):
        return True
    if _is_instance(error, "mlflow.exceptions", "MlflowException"):
        return error.get_http_status_code() >= 500  # type: ignore[attr-defined]
    return any(_is_instance(error, *class_path) for class_path in TRANSIENT_ERROR_CLASSES)


def _is_instance(error: BaseException, module_name: str, class_name: str) -> bool:
    """Check the class of `error` without an import: a module that is not loaded raised nothing."""
    error_class = getattr(sys.modules.get(module_name), class_name, None)
    return error_class is not None and isinstance(error, error_class)


def _should_retry(task: Any, task_run: Any, state: State) -> bool:
    return isinstance(state.data, BaseException) and is_transient_failure(state.data)


def pipeline_task(function: Callable[Parameters, Result]) -> Task[Parameters, Result]:
    """Make `function` a task, whose name is the flow's current step while it runs."""
    return _create_task(function)


def retried_task(function: Callable[Parameters, Result]) -> Task[Parameters, Result]:
    """Make a `pipeline_task` of idempotent I/O. A refusal of the user's input is never retried."""
    return _create_task(
        function,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_should_retry,
    )


def _create_task(
    function: Callable[Parameters, Result], **options: Any
) -> Task[Parameters, Result]:
    @wraps(function)
    def run_step(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        update_progress(step=function.__name__.replace("_", " "), detail="")
        return function(*args, **kwargs)

    # Tasks have side effects, and their results hold live connections: Prefect stores neither.
    return task(cache_policy=NO_CACHE, persist_result=False, **options)(run_step)
