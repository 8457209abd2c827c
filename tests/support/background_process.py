"""A subprocess whose output a test reads while it runs."""

import re
import subprocess

from tests.support.process_utils import get_process_tree, kill_processes
from tests.support.waiting import wait_until


class BackgroundProcess(subprocess.Popen):
    """Writes both output streams to `log_path`. Leaving its block kills its process tree."""

    def __init__(self, command, log_path, **popen_options):
        self.log_path = log_path
        self._log_offset = 0
        with log_path.open("w") as log_file:
            super().__init__(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, **popen_options
            )

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def wait_until(self, predicate, timeout_seconds=300, interval_seconds=0.05):
        """Return the first truthy result of `predicate`. Fail at once if the process exits."""

        def check_predicate():
            has_exited = self.poll() is not None
            result = predicate()
            assert result or not has_exited, f"Exit code {self.returncode}:\n{self.read_log()}"
            return result

        return wait_until(check_predicate, timeout_seconds, interval_seconds, self.read_log)

    def wait_for_log(self, pattern, timeout_seconds=300):
        """Return the next match of the regular expression `pattern`, after the previous match."""
        expression = re.compile(pattern)
        match = self.wait_until(
            lambda: expression.search(self.read_log(), self._log_offset), timeout_seconds
        )
        self._log_offset = match.end()
        return match

    def kill_tree(self):
        if self.poll() is not None:
            return
        kill_processes(get_process_tree(self.pid))
        self.wait()

    def __exit__(self, *exception_info):
        self.kill_tree()
        super().__exit__(*exception_info)
