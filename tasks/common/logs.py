"""Route the project's log records to standard error and to the log of the active Prefect run."""

import logging
import sys
import time
from collections.abc import Iterable

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import remove_control_characters

LOGGER_NAMES = ("plantlab", "flows", "tasks", "plantmodels")
PREFECT_RUN_LOGGER_NAMES = ("prefect.flow_runs", "prefect.task_runs")
TASK_SUCCESS_MESSAGE = "Finished in state Completed()"


def configure_logging() -> None:
    """Attach the handlers to the loggers in `LOGGER_NAMES`. A second call changes nothing."""
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        if any(isinstance(handler, ConsoleHandler) for handler in logger.handlers):
            continue
        logger.addHandler(ConsoleHandler())
        logger.addHandler(PrefectRunHandler())
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
        # Prefect adds a handler to the root logger, which would print each record again.
        logger.propagate = False
    for name in PREFECT_RUN_LOGGER_NAMES:
        logging.getLogger(name).addFilter(_filter_run_record)


def is_in_flow_run() -> bool:
    """Return whether a Prefect flow run is active in this context, without importing Prefect."""
    # The attribute is missing while another thread is importing the module.
    context_class = getattr(sys.modules.get("prefect.context"), "FlowRunContext", None)
    return context_class is not None and context_class.get() is not None


def send_to_flow_run(lines: Iterable[str]) -> None:
    """Add `lines` to the log of the active Prefect run, if there is one, without printing them."""
    handler = PrefectRunHandler()
    for line in filter(str.strip, lines):
        handler.handle(logging.makeLogRecord({"msg": line, "levelno": logging.INFO}))


def _filter_run_record(record: logging.LogRecord) -> bool:
    """Drop a task's success message, and the traceback of an error whose message explains it."""
    if record.name == "prefect.task_runs" and record.msg == TASK_SUCCESS_MESSAGE:
        return False
    if record.exc_info and isinstance(record.exc_info[1], PlantlabError | KeyboardInterrupt):
        record.exc_info = None
    return True


class ConsoleHandler(logging.Handler):
    """Print each record as one line on the current `sys.stderr`, above any progress display."""

    last_emit_time = 0.0  # of any instance, by `time.monotonic`

    def emit(self, record: logging.LogRecord) -> None:
        # Imported here, so that Ray workers that log nothing do not load Rich.
        from tasks.common.console import stderr_console

        ConsoleHandler.last_emit_time = time.monotonic()
        try:
            stderr_console.print(remove_control_characters(record.getMessage()))
        except Exception:
            self.handleError(record)


class PrefectRunHandler(logging.Handler):
    """Send each record to the Prefect API as a log entry of the active flow run or task run."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_in_flow_run():
            return
        from prefect.logging import get_run_logger
        from rich.markup import escape

        try:
            adapter = get_run_logger()
            if not isinstance(adapter, logging.LoggerAdapter):  # run logging is disabled
                return
            run_logger = adapter.logger
            if not run_logger.isEnabledFor(record.levelno):
                return
            run_record = run_logger.makeRecord(
                run_logger.name,
                record.levelno,
                record.pathname,
                record.lineno,
                # `prefect deployment run --watch` renders a message as Rich markup.
                escape(remove_control_characters(record.getMessage())),
                args=(),
                exc_info=record.exc_info,
                extra=adapter.extra,
            )
            # `run_logger.handle` would also propagate to Prefect's console handler.
            for handler in run_logger.handlers:
                if record.levelno >= handler.level:
                    handler.handle(run_record)
        except Exception:
            self.handleError(record)
