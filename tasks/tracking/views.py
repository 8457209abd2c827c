"""Saved views for MLflow's UI, which by default collapses child runs and hides their parameters."""

import json
import time
from typing import Any

from tasks.config.search_space import SearchSpace
from tasks.runs.result import SELECTION_METRIC
from tasks.tracking.params import ChartAxis
from tasks.tracking.tracker import ExperimentTracker

CHART_SECTION_ID = "search"


class TrialsView:
    """A table and charts of one network's trials, best first.

    The hyperparameters in `space` are its columns and chart axes. Trials must be logged with the
    extra parameters that `chart_axes` define. Only `save` calls MLflow.
    """

    def __init__(
        self,
        tracker: ExperimentTracker,
        parent_run_id: str,
        network: str,
        space: SearchSpace,
        first_trial: dict[str, Any],
    ) -> None:
        self._tracker = tracker
        self._parent_run_id = parent_run_id
        self._network = network
        self._share_key = f"{parent_run_id[:8]}-{network}"
        self.chart_axes = [
            ChartAxis(name, options, first_trial[name]) for name, options in space.items()
        ]
        self.url = tracker.get_run_url(viewStateShareKey=self._share_key)

    def save(self) -> None:
        """Store the view as an experiment tag, so that `url` opens it. Idempotent."""
        client = self._tracker.client
        parent_name = client.get_run(self._parent_run_id).info.run_name
        view = {
            "name": f"{self._network} trials of {parent_name}",
            "createdAt": int(time.time() * 1000),
            "state": json.dumps(self._build_state()),
        }
        tag_key = f"mlflow.sharedViewState.{self._share_key}"
        client.set_experiment_tag(self._tracker.experiment_id, tag_key, json.dumps(view))

    def _build_state(self) -> dict[str, Any]:
        hyperparameters = [axis.hyperparameter for axis in self.chart_axes]
        axis_names = [axis.param_name for axis in self.chart_axes]
        param_names = dict.fromkeys([*hyperparameters, *axis_names])
        metric_column = f"metrics.`{SELECTION_METRIC}`"
        return {
            "searchFilter": (
                f"tags.`mlflow.parentRunId` = '{self._parent_run_id}' and tags.stage = 'search' "
                f"and params.network = '{self._network}'"
            ),
            "orderByKey": metric_column,
            "orderByAsc": False,
            "selectedColumns": [
                metric_column,
                *(f"params.`{name}`" for name in param_names),
                "metrics.`epoch`",
                "tags.`outcome`",
            ],
            "runsHiddenMode": "SHOW_ALL",
            "compareRunSections": [
                {"uuid": CHART_SECTION_ID, "name": "Search", "display": True, "columns": 1}
            ],
            "compareRunCharts": _build_charts(axis_names),
        }


def _build_charts(axis_names: list[str]) -> list[dict[str, Any]]:
    parallel_coordinates = {
        "type": "PARALLEL",
        "selectedParams": axis_names,
        "selectedMetrics": [SELECTION_METRIC],
        "showAllRuns": True,
    }
    learning_curves = {
        "type": "LINE",
        "metricKey": SELECTION_METRIC,
        "selectedMetricKeys": [SELECTION_METRIC],
        "xAxisKey": "step",
        "lineSmoothness": 0,
    }
    return [
        chart | {"uuid": chart["type"], "metricSectionId": CHART_SECTION_ID}
        for chart in (parallel_coordinates, learning_curves)
    ]
