"""The data from which a report is rendered."""

from dataclasses import dataclass, field
from functools import cached_property

from plantmodels.data.manifest import Manifest
from plantmodels.data.splitting.overlays import LEAVE_OUT_PATTERN
from plantmodels.evaluation.cost import InferenceCost
from plantmodels.evaluation.results import EvaluationResult
from plantmodels.evaluation.visualization import ModelVisualization
from plantmodels.inference.predictions import Predictions
from tasks.reporting.findings import EffectsByNetwork
from tasks.runs.result import RunResult


@dataclass(frozen=True)
class RunEvaluation:
    """A finished run, with its model's predictions on the test split of `manifest`."""

    run: RunResult
    manifest: Manifest
    predictions: Predictions

    @cached_property
    def test(self) -> EvaluationResult:
        """The evaluation of `predictions`."""
        return EvaluationResult.from_predictions(self.manifest.get_split("test"), self.predictions)


@dataclass
class VariantSummary:
    """A study's variant or a sweep's finalist, with one result for each seed or fold."""

    name: str
    results: list[RunEvaluation]
    mlflow_url: str = ""
    published_accuracy: str = ""
    cost: InferenceCost | None = None
    visualization: ModelVisualization | None = None
    faithfulness: list[dict[str, float]] = field(default_factory=list)  # metrics, one dict per run

    @property
    def best_result(self) -> RunEvaluation:
        """The result of the run that ranks first on validation."""
        return max(self.results, key=lambda result: result.run.ranking_key)

    @property
    def has_folds(self) -> bool:
        """Whether the runs are cross-validation folds rather than seeds."""
        return len({result.manifest.id for result in self.results}) > 1

    @property
    def has_left_out_values(self) -> bool:
        """Whether each run is tested on one value of a user's column."""
        return bool(LEAVE_OUT_PATTERN.fullmatch(self.results[0].manifest.overlay_name))

    @cached_property
    def pooled_tests(self) -> list[EvaluationResult]:
        """One test result for each seed, or a single one that concatenates the folds."""
        tests = [result.test for result in self.results]
        return [EvaluationResult.concatenate(tests)] if self.has_folds else tests


@dataclass(frozen=True)
class Report:
    """The content of a study's or a sweep's HTML report."""

    title: str
    variants: list[VariantSummary]  # the others are compared with the first
    notes: list[str]
    protocol: list[str] = field(default_factory=list)  # the differences from the paper's protocol
    trials: dict[str, list[RunResult]] = field(default_factory=dict)  # a sweep's, by network
    effects: EffectsByNetwork = field(default_factory=dict)
    conclusion: list[str] = field(default_factory=list)
