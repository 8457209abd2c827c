"""The sweep flow: version the data, search, train the finalists, promote and report."""

from collections.abc import Sequence

from prefect import flow

from flows.promotion import promote_finalists
from tasks.common.workspace import Workspace
from tasks.config.schema import parse_duration
from tasks.pipeline.dataset import prepare_dataset_version
from tasks.pipeline.evaluation import evaluate_incumbents
from tasks.pipeline.planning import (
    benchmark_networks,
    create_execution_plan,
    extract_frozen_features,
)
from tasks.pipeline.registration import start_load_check
from tasks.pipeline.reports import generate_sweep_report
from tasks.pipeline.resume import SweepRequest, resolve_request
from tasks.pipeline.search import estimate_search_effects, save_trial_views, search_hyperparameters
from tasks.pipeline.session import open_session
from tasks.pipeline.training import train_finalists
from tasks.planning.time_budget import TimeBudget
from tasks.reporting.findings import describe_search
from tasks.services.flow_status import track_progress


@flow(name="sweep")
@track_progress
def sweep(
    data: str | None = "",
    preset: str | None = "",
    budget: str | None = "",
    overrides: Sequence[str] | None = (),
    resume: bool = False,
    extend: int = 0,
) -> str:
    """Search each network's hyperparameters, and register the best model of each.

    Args:
        data: Photos to add first: a directory of class directories, an archive or an s3:// prefix.
        preset: A preset in params.yaml, such as quick or paper.
        budget: A time limit for the whole sweep, such as 30m or 2h.
        overrides: Settings to change, such as train.epochs=3.
        resume: Continue the latest interrupted sweep.
        extend: Add this many trials for each network to the latest finished sweep.

    Returns:
        The id of the MLflow parent run.
    """
    workspace = Workspace.find()
    request = SweepRequest.from_arguments(workspace.root, data, preset, budget, overrides)
    request = resolve_request(workspace, request, resume, extend)
    settings = request.load_settings(workspace)
    time_budget = TimeBudget.from_command_start(parse_duration(settings.sweep.budget))
    dataset_version = prepare_dataset_version(workspace, settings, data or None)
    with open_session("sweep", workspace, settings, dataset_version, request) as session:
        extract_frozen_features(session)
        benchmarks = benchmark_networks(session)
        incumbent_predictions = evaluate_incumbents(session)
        plan = create_execution_plan(session, benchmarks, time_budget)
        view_urls = save_trial_views(session)
        trials = search_hyperparameters(session, plan)
        effects = estimate_search_effects(session, trials)
        with start_load_check(session) as load_check:
            finalists = train_finalists(session, plan, trials)
            results = promote_finalists(
                session,
                finalists,
                load_check,
                incumbent_predictions,
                view_urls,
                findings=describe_search(effects),
            )
        generate_sweep_report(session, finalists, trials, effects, results)
        return session.run_logger.parent_run_id
