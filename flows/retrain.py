"""The retraining flow: poll the inbox, version the new images, train a challenger, gate it."""

from collections.abc import Sequence

from prefect import flow

from tasks.common.workspace import Workspace
from tasks.pipeline.inbox import rank_review_queue, screen_inbox, version_inbox_images
from tasks.retraining.outcome import (
    RetrainOutcome,
    create_gate_outcome,
    create_held_outcome,
    create_idle_outcome,
)
from tasks.retraining.poll import complete_poll, open_poll
from tasks.retraining.session import PollSession, RetrainOptions
from tasks.retraining.status import BUSY
from tasks.retraining.triggers import should_version_inbox, summarize_changes
from tasks.services.flow_status import track_progress


@flow(name="retrain")
@track_progress
def retrain(
    preset: str | None = "",
    overrides: Sequence[str] | None = (),
    accept: bool = False,
    force: bool = False,
) -> str:
    """Ingest the inbox, and challenge the champion if enough has changed. Returns the outcome.

    Args:
        preset: A preset in params.yaml.
        overrides: Settings to change, such as retrain.min_photos=10.
        accept: Ingest a batch that is held, and trust its labels.
        force: Train, however little has changed.
    """
    options = RetrainOptions(preset or None, overrides or (), accept, force)
    with open_poll(Workspace.find(), options) as session:
        if session is None:
            return BUSY
        outcome = _run_poll(session)
        complete_poll(session, outcome)
        return outcome.status


def _run_poll(session: PollSession) -> RetrainOutcome:
    changes = summarize_changes(session, session.inbox.manifest)
    screening = screen_inbox(session, changes)
    session.recorder.record_drift(screening.drift_message)
    if screening.held_image_count:
        return create_held_outcome(screening.held_image_count)
    if not should_version_inbox(session.inbox, changes):
        return create_idle_outcome(changes)

    changes = version_inbox_images(session)
    if not changes.should_train:  # the dataset may have had these images already
        return create_idle_outcome(changes)
    _challenge_champion(session, changes.dataset_version)
    rank_review_queue(session)
    return create_gate_outcome(session)


def _challenge_champion(session: PollSession, dataset_version: str) -> None:
    """Train and gate a challenger: by a warm start if possible, and otherwise by a sweep."""
    # Imported here, so that a poll that trains nothing loads neither Ray nor torch.
    if session.champion_version and session.settings.retrain.mode != "sweep":
        from flows.train import train_challenger

        train_challenger(
            session.workspace, session.settings, session.champion_version, dataset_version
        )
        return

    from flows.sweep import sweep
    from tasks.pipeline.resume import is_sweep_interrupted

    preset = session.options.preset
    overrides = [*session.options.overrides, "data.overlay=none"]
    resume = is_sweep_interrupted(session.workspace, preset, overrides)
    sweep(preset=preset, overrides=overrides, resume=resume)
