"""`make install TORCH_BACKEND=...`, with a uv that only records its arguments."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.compose_files import REPOSITORY_ROOT

INSTALL_INPUTS = ("Makefile", "pyproject.toml", "requirements.lock", "infra/relax_torch_pins.py")


@pytest.fixture
def checkout(tmp_path):
    for directory in ("infra", ".venv/bin", ".venv/uv/bin"):
        (tmp_path / directory).mkdir(parents=True)
    for relative_path in INSTALL_INPUTS:
        shutil.copy2(REPOSITORY_ROOT / relative_path, tmp_path / relative_path)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    uv_path = tmp_path / ".venv/uv/bin/uv"
    uv_path.write_text('#!/bin/sh\necho "$@" >>uv.log\n')
    uv_path.chmod(0o700)
    return tmp_path


def run_make_install(checkout, *assignments):
    """Return the arguments of uv's first call, or an empty string if it was not called."""
    log_path = checkout / "uv.log"
    log_path.write_text("")
    variables = {"PATH": os.environ["PATH"]}  # without the MAKEFLAGS of `make test`
    subprocess.run(["make", "install", *assignments], cwd=checkout, env=variables, check=True)
    return log_path.read_text().partition("\n")[0]


def read_requirements(path):
    """Return each requirement's text, with its hashes, by package name."""
    lines = path.read_text().replace("\\\n", "").splitlines()
    return {re.match(r"[\w.-]+", line)[0]: line for line in lines if not line.startswith("#")}


def test_default_backend_installs_the_lock_once(checkout):
    assert re.fullmatch(r"pip sync .* requirements.lock", run_make_install(checkout))
    assert run_make_install(checkout) == ""


def test_backend_is_kept_until_another_is_named(checkout):
    run_make_install(checkout)
    arguments = run_make_install(checkout, "TORCH_BACKEND=cpu")
    assert "--torch-backend cpu" in arguments
    assert "--reinstall-package torch " in arguments
    assert run_make_install(checkout) == ""

    os.utime(checkout / ".venv/installed", (0, 0))  # as after a change to the lock
    assert "--torch-backend cpu" in run_make_install(checkout)

    arguments = run_make_install(checkout, "TORCH_BACKEND=pypi")
    assert re.match(r"pip sync .* --reinstall-package torch ", arguments)


def test_constraints_relax_only_torch_and_its_dependencies(checkout):
    run_make_install(checkout, "TORCH_BACKEND=cu126")
    locked = read_requirements(checkout / "requirements.lock")
    constraints = read_requirements(checkout / ".venv/constraints.txt")

    for name in ("torch", "torchvision"):
        assert constraints.pop(name) == locked.pop(name).split()[0].replace("==", "<=")
    unpinned_prefixes = ("cuda-", "nvidia-", "setuptools", "triton")
    assert constraints == {
        name: line for name, line in locked.items() if not name.startswith(unpinned_prefixes)
    }
