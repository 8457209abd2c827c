"""The tasks that follow training in every flow that registers a model."""

from collections.abc import Sequence

from plantmodels.inference.predictions import Predictions
from tasks.pipeline.evaluation import calibrate_best_models, predict_test_split
from tasks.pipeline.onnx_storage import export_in_background
from tasks.pipeline.promotion import run_promotion_gate
from tasks.pipeline.registration import register_models, verify_registered_models
from tasks.pipeline.results import PublishedResults, publish_results
from tasks.pipeline.session import FlowSession
from tasks.registry.load_check import LoadCheckProcess
from tasks.registry.model_registry import CHAMPION
from tasks.runs.ranking import Finalist


def promote_finalists(
    session: FlowSession,
    finalists: list[Finalist],
    load_check: LoadCheckProcess | None,
    incumbent_predictions: dict[str, Predictions] | None = None,
    view_urls: dict[str, str] | None = None,
    alias: str = CHAMPION,
    findings: Sequence[str] = (),
) -> PublishedResults:
    """Calibrate, register and gate each network's best run, then publish the test scores.

    `finalists` is ordered best first, and the winner challenges `alias`.
    `findings` are a sweep's sentences on its hyperparameters.
    """
    candidates = calibrate_best_models(session, finalists)
    models = register_models(session, candidates)
    verify_registered_models(session, models, load_check)
    with export_in_background(session, models[0]):
        decisions = run_promotion_gate(session, models, incumbent_predictions or {}, alias)
        test_predictions = predict_test_split(session, finalists)  # only after every decision
    return publish_results(
        session, finalists, models, decisions, test_predictions, view_urls or {}, alias, findings
    )
