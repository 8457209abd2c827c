"""Call generator functions in a subprocess, which may hang or crash without harming the caller.

Run as a module, this is that subprocess.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil

from plantmodels.common.errors import PlantlabError
from tasks.common.formatting import format_error
from tasks.services.processes import terminate_process_trees

TERMINATION_TIMEOUT_SECONDS = 3
MAX_OUTPUT_LINE_LENGTH = 300


class IsolatedCallError(Exception):
    """The function raised an exception, timed out, or ended its process."""


class IsolatedProcess:
    """A subprocess that runs one call at a time. Its standard streams go to a temporary file."""

    def __init__(self) -> None:
        self.connection, child_connection = Pipe()
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=self._output_file,
                pass_fds=[child_connection.fileno()],
            )

    def submit_call(self, function_name: str, *arguments: Any) -> None:
        """Start the generator function `function_name`, which has the form `module:function`."""
        with suppress(ConnectionError):  # `receive_values` reports the exit
            self.connection.send((function_name, arguments))

    def receive_values(self, timeout_seconds: float) -> Iterator[Any]:
        """Yield the values of the submitted call, waiting up to `timeout_seconds` for each.

        Raises:
            PlantlabError: The function raised one, with this message.
            IsolatedCallError: The call failed in any other way.
        """
        while True:
            if not self.connection.poll(timeout_seconds):
                raise IsolatedCallError(f"no result within {timeout_seconds:g} s")
            try:
                value = self.connection.recv()
            except (EOFError, ConnectionError):
                raise IsolatedCallError(self._describe_exit()) from None
            if isinstance(value, StopIteration):
                return
            if isinstance(value, Exception):
                raise value
            yield value

    def close(self) -> None:
        """Terminate the subprocess and its descendants."""
        if self._process.poll() is None:
            process = psutil.Process(self._process.pid)
            terminate_process_trees([process], TERMINATION_TIMEOUT_SECONDS)
            self._process.poll()  # not `wait`: a process in a GPU driver call may survive SIGKILL
        self.connection.close()
        self._output_file.close()

    def _describe_exit(self) -> str:
        """Return how the subprocess ended, with its last line of output."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TERMINATION_TIMEOUT_SECONDS)
        exit_code = self._process.returncode
        if exit_code and exit_code < 0:
            description = f"the process ended with signal {-exit_code}"
        else:
            description = f"the process exited with status {exit_code}"
        self._output_file.seek(0)
        last_line = self._output_file.read().decode(errors="replace").strip().rpartition("\n")[2]
        if last_line and len(last_line) <= MAX_OUTPUT_LINE_LENGTH:
            return f"{description}: {last_line}"
        return description


def serve_calls(connection: Connection) -> None:
    """Run each submitted call. Send its values, and then `StopIteration` or its error."""
    while True:
        try:
            function_name, arguments = connection.recv()
        except EOFError:
            return
        try:
            for value in pkgutil.resolve_name(function_name)(*arguments):
                connection.send(value)
        except PlantlabError as error:
            connection.send(PlantlabError(str(error)))
        except Exception as error:
            connection.send(IsolatedCallError(format_error(error)))
        else:
            connection.send(StopIteration())


if __name__ == "__main__":
    from tasks.diagnostics import isolation  # a class of `__main__` could not be unpickled

    # SIGTERM then runs the `finally` blocks that delete a check's probe files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    try:
        isolation.serve_calls(Connection(descriptor))
    except KeyboardInterrupt:
        os._exit(1)  # skips the libraries' slow exit handlers
