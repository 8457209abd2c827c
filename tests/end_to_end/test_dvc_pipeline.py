"""The workspace's DVC pipeline, after `dvc repro` has run a sweep with nothing configured."""

import pytest


@pytest.fixture
def workspace(completed_sweep, workspace_factory):
    return workspace_factory.copy_workspace(completed_sweep)


def test_ray_and_prefect_write_nothing_into_the_home_directory(completed_sweep):
    home_directory = completed_sweep.root.parent / "home"

    assert {path.name for path in home_directory.iterdir()} <= {".cache", ".config"}


def test_ray_starts_with_the_file_that_disables_its_metadata_probes(completed_sweep):
    bootstrap_path = completed_sweep.root / ".plantlab/ray/ray_bootstrap_config.yaml"

    assert bootstrap_path.read_text() == "{}\n"


def test_sweep_makes_no_git_commit(completed_sweep):
    result = completed_sweep.run_subprocess("git", "rev-list", "--count", "HEAD")

    assert int(result.stdout) == 1


def test_git_ignores_the_report(completed_sweep):
    result = completed_sweep.run_subprocess("git", "status", "--porcelain", "-uall")

    assert "sweep-results/metrics.json" in result.stdout
    assert "report" not in result.stdout


def test_dvc_shows_the_metrics(workspace):
    assert "test_accuracy" in workspace.run_subprocess("dvc", "metrics", "show").stdout


def test_dvc_plots_the_curves_and_the_confusion_matrix(workspace):
    workspace.run_subprocess("dvc", "plots", "show")

    page = (workspace.root / "dvc_plots/index.html").read_text()
    assert "val_macro_f1" in page
    assert "synthetic_healthy" in page


def test_dvc_shows_a_changed_hyperparameter(workspace):
    workspace.update_params({"networks.ea-hfa.alpha": 0.25})

    assert "networks.ea-hfa.alpha" in workspace.run_subprocess("dvc", "params", "diff").stdout


def test_second_repro_does_not_sweep_again(workspace):
    result = workspace.run_subprocess("dvc", "repro")

    assert "Stage 'sweep' didn't change" in result.stdout
    assert len(workspace.search_runs("tags.stage = 'sweep'")) == 1
