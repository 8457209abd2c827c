"""Importing plantlab in a project that has its own `tasks` or `flows`."""

import subprocess
import sys

import pytest


def run_python(code, directory):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=directory, capture_output=True, text=True, timeout=60
    )


def create_file(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("OWNER = 'user'")


def test_plain_directories_import_beside_plantlab(tmp_path):
    create_file(tmp_path / "tasks" / "mine.py")
    create_file(tmp_path / "flows" / "mine.py")
    code = (
        "import sys, plantlab, tasks.mine, flows.mine; plantlab.load_model, plantlab.run_sweep; "
        "print(tasks.mine.OWNER, flows.mine.OWNER, 'torch' in sys.modules)"
    )

    assert run_python(code, tmp_path).stdout.split() == ["user", "user", "False"]


@pytest.mark.parametrize("path", ["tasks.py", "flows/__init__.py"])
def test_module_that_hides_a_package_is_named(tmp_path, path):
    create_file(tmp_path / path)

    last_line = run_python("import plantlab", tmp_path).stderr.splitlines()[-1]

    assert last_line.startswith(f"ImportError: {tmp_path / path.partition('/')[0]} hides")
