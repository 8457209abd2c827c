"""Run DVC in the test process. Commands that tests start as subprocesses use DVC's own."""

import io
import subprocess
from contextlib import chdir, redirect_stderr, redirect_stdout

from tasks.storage import dvc
from tests.support.library_caches import cache_dvc_yaml

run_in_subprocess = dvc._run_command


def run_command(directory, *command):
    """Run DVC's entry point in this process, which saves a second of imports for each call."""
    prefix_length = len(dvc.DVC_COMMAND)
    if command[:prefix_length] != dvc.DVC_COMMAND:
        return run_in_subprocess(directory, *command)
    from dvc.cli import main

    cache_dvc_yaml()
    stdout = io.StringIO()
    stderr = io.StringIO()
    with chdir(directory), redirect_stdout(stdout), redirect_stderr(stderr):
        returncode = main(list(command[prefix_length:]))
    return subprocess.CompletedProcess(command, returncode, stdout.getvalue(), stderr.getvalue())
