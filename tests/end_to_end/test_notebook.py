"""The example notebook, in a real kernel, in a project that has its own `tasks` directory."""

import json
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.support.workspace_harness import WorkspaceHarness

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples" / "quickstart.ipynb"
SUMMARY_CODE = """
import json
summary = {
    "is_champion": result.is_champion,
    "hill_photos": by_farm["hill"]["photos"],
    "accuracies": [rows["correct"].mean(), result.metrics["test_accuracy"]],
    "embedding_count": len(embeddings),
}
Path("summary.json").write_text(json.dumps(summary))
"""


def test_example_notebook_runs(tmp_path, workspace_factory, prefect_server, fork_variables):
    (tmp_path / "tasks").mkdir()
    workspace_factory.install_mlflow_schema(tmp_path / "sample-workspace")
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(SUMMARY_CODE))
    variables = WorkspaceHarness(tmp_path, prefect_server).build_environment(
        use_prefect=True, IPYTHONDIR=tmp_path / "ipython", **fork_variables
    )

    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=variables)

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["is_champion"]
    assert summary["hill_photos"] == 48
    assert len(set(summary["accuracies"])) == 1
    assert summary["embedding_count"] == 8
