"""Saved views of trials, as Chromium renders them in MLflow's UI."""

import os
import shutil
import sys

import pytest

from tasks.config.loader import load_settings
from tasks.config.search_space import Range
from tasks.runs.result import SELECTION_METRIC
from tasks.services.health import MLFLOW_HEALTH_PATH, is_server_healthy
from tasks.tracking.tracker import ExperimentTracker
from tasks.tracking.views import TrialsView
from tests.support.background_process import BackgroundProcess
from tests.support.mlflow_workspace import create_mlflow_workspace
from tests.support.prefect_server import find_free_port

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

SERVER_VARIABLES = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}
MANY_BACKBONES = f"search.ea-hfa.backbone={[f'resnet{depth}' for depth in range(31)]}"
# The chart draws each line as one stroke on its `foreground` canvas.
COUNT_STROKES_SCRIPT = """
for (const [method, update] of [["stroke", count => count + 1], ["clearRect", () => 0]]) {
    const original = CanvasRenderingContext2D.prototype[method];
    CanvasRenderingContext2D.prototype[method] = function (...parameters) {
        this.canvas.dataset.strokes = update(Number(this.canvas.dataset.strokes || 0));
        return original.apply(this, parameters);
    };
}
"""


@pytest.fixture(scope="module")
def workspace(workspace_factory, tmp_path_factory):
    return create_mlflow_workspace(workspace_factory, tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="module")
def tracker(workspace):
    return ExperimentTracker(workspace, "leaves")


@pytest.fixture(scope="module")
def server_url(workspace, tracker, fork_variables):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    command += ["--backend-store-uri", tracker.client.tracking_uri]
    with BackgroundProcess(
        command,
        log_path=workspace.root / "server.log",
        cwd=workspace.root,
        env=os.environ | SERVER_VARIABLES | fork_variables,
    ) as server:
        server.wait_until(lambda: is_server_healthy(port, MLFLOW_HEALTH_PATH))
        yield url


@pytest.fixture(scope="module")
def page(browser):
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.add_init_script(COUNT_STROKES_SCRIPT)
    return page


def select_option(options, index):
    """Cycle through a list of choices, or through the two ends of a range."""
    choices = (options.low, options.high) if isinstance(options, Range) else options
    return choices[index % len(choices)]


def log_search(tracker, settings, network, trial_count):
    """Log `trial_count` trials and their view, and return the view's URL."""
    space = settings.search_spaces[network]
    first_trial = settings.get_first_trial_hyperparameters(network)
    trials = [first_trial]
    for index in range(trial_count - 1):
        trials.append({name: select_option(options, index) for name, options in space.items()})

    parent_run_id = tracker.create_run("sweep", {})
    view = TrialsView(tracker, parent_run_id, network, space, first_trial)
    view.save()
    for number, hyperparameters in enumerate(trials, start=1):
        params = {"network": network, **hyperparameters}
        for axis in view.chart_axes:
            params |= axis.format_extra_params(hyperparameters[axis.hyperparameter])
        tags = {"mlflow.parentRunId": parent_run_id, "stage": "search"}
        epoch = {"epoch": 1, "time": 1, SELECTION_METRIC: number / 100}
        tracker.log_batch(tracker.create_run(f"trial {number}", tags), params, [epoch])
    return view.url


@pytest.mark.parametrize(
    ("network", "overrides", "trial_count"),
    [
        # The default space, which has `[1]` beside `[1, 2]`, and `null` beside numbers.
        ("pltransformer", ["search.pltransformer.micro_batch=[null, 8, 16]"], 9),
        # The default space, 31 texts, and a range beside trial 1's `null`.
        ("ea-hfa", [MANY_BACKBONES, "search.ea-hfa.micro_batch={low: 4, high: 16}"], 32),
    ],
)
def test_parallel_coordinates_chart_draws_every_trial(
    page, workspace, tracker, server_url, network, overrides, trial_count
):
    from playwright.sync_api import expect

    settings = load_settings(workspace.params_path, overrides=overrides)
    route = log_search(tracker, settings, network, trial_count).partition("#")[2]

    page.goto("about:blank")
    page.goto(f"{server_url}/#{route}&compareRunsMode=CHART")

    canvas = page.locator(".parcoords canvas.foreground")
    canvas.wait_for(state="attached", timeout=120_000)
    expect(canvas).to_have_attribute("data-strokes", str(trial_count), timeout=30_000)
