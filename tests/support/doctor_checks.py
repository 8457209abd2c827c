"""Checks that misbehave. The runner's subprocess imports them, so they import no large library."""

import os
import signal
import subprocess
import sys
import time

from plantmodels.common.errors import PlantlabError
from tasks.diagnostics.results import CheckResult, Status


def report_pid(context):
    print("output of a library")
    yield CheckResult(Status.PASSED, str(os.getpid()))


def raise_unexpected_error(context):
    raise ConnectionError(f"https://ann:pa/ss@host/x?sig=abc rejected\n{os.environ['S3_TOKEN']}")


def raise_expected_error(context):
    raise PlantlabError("The cause; its remedy.")


def kill_process(context):
    print("driver fault", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hang_with_child_process(context):
    probe_path = context.workspace.root / "probe"
    probe_path.touch()
    try:
        yield CheckResult(Status.PASSED, str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    finally:
        probe_path.unlink()


def hang_rank(*arguments):
    time.sleep(600)
