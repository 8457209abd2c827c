"""The train flow: one run, which is registered and gated like a sweep's winner."""

from prefect import flow

from flows.promotion import promote_finalists
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.config.schema import Settings
from tasks.pipeline.dataset import prepare_dataset_version
from tasks.pipeline.registration import start_load_check
from tasks.pipeline.repetition import configure_repetition
from tasks.pipeline.session import FlowKind, open_session
from tasks.pipeline.training import train_single_run
from tasks.pipeline.warm_start import configure_challenger, prepare_warm_start
from tasks.services.flow_status import track_progress


@flow(name="train")
@track_progress
def train(
    model: str = "ea-hfa",
    data: str | None = None,
    preset: str | None = None,
    overrides: list[str] | None = None,
    from_model: str | None = None,
) -> str:
    """Train one network once, and register it.

    Args:
        model: ea-hfa, pltransformer, a timm name, or module:factory.
        data: Photos to add first: a directory of class directories, an archive or an s3:// prefix.
        preset: A preset in params.yaml, such as quick or paper.
        overrides: Settings to change, such as train.epochs=3.
        from_model: An alias or a version number, whose settings and dataset version to repeat.

    Returns:
        The id of the MLflow parent run.
    """
    workspace = Workspace.find()
    settings = load_settings(workspace.params_path, preset, overrides or (), network=model)
    dataset_version = prepare_dataset_version(workspace, settings, data)
    tags: dict[str, str] = {}
    if from_model:
        repetition = configure_repetition(workspace, settings, from_model, overrides or ())
        settings, dataset_version, tags = repetition
    return _train_and_promote("train", workspace, settings, dataset_version, tags)


def train_challenger(
    workspace: Workspace, settings: Settings, champion_version: str, dataset_version: str
) -> None:
    """Warm-start one run from the champion, and gate it. This is part of the retrain flow."""
    challenger = configure_challenger(workspace, settings, champion_version, dataset_version)
    _train_and_promote("retrain", workspace, challenger.settings, dataset_version, challenger.tags)


def _train_and_promote(
    kind: FlowKind,
    workspace: Workspace,
    settings: Settings,
    dataset_version: str,
    tags: dict[str, str],
) -> str:
    """Train one run, from the version in any `warm_from` tag. Return the parent run's id."""
    with (
        open_session(kind, workspace, settings, dataset_version, run_tags=tags) as session,
        start_load_check(session) as load_check,
    ):
        warm_start = prepare_warm_start(session, tags["warm_from"]) if "warm_from" in tags else None
        finalists = train_single_run(session, warm_start)
        promote_finalists(session, finalists, load_check)
        return session.run_logger.parent_run_id
