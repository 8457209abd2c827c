"""The outcome of a retraining poll, and the notes that accompany it."""

from dataclasses import dataclass

from plantmodels.data.manifest import Manifest
from tasks.datasets.review.held_images import format_held_summary
from tasks.datasets.summaries import summarize_rejections
from tasks.registry.model_registry import CHAMPION, get_verdict_tag
from tasks.retraining.session import PollSession, find_latest_challenger, format_rejection_note
from tasks.retraining.status import HELD, KEPT, NOTHING_NEW, PROMOTED, TOO_FEW
from tasks.retraining.triggers import ChangeSummary

MAX_DISPLAYED_REASONS = 5


@dataclass(frozen=True)
class RetrainOutcome:
    """How a poll ended."""

    status: str  # one of the constants in `tasks.retraining.status`
    message: str


def create_idle_outcome(changes: ChangeSummary) -> RetrainOutcome:
    """Return the outcome of a poll whose `changes` do not justify training."""
    if changes.has_enough_changes:
        classes = ", ".join(changes.classes) or "none"
        message = f"Training needs two classes, and the photos have: {classes}."
        return RetrainOutcome(TOO_FEW, message)
    if changes.change_count:
        message = (
            f"{changes.change_count} photos are new or changed; retraining waits for "
            f"{changes.min_change_count}, or for --force."
        )
        return RetrainOutcome(TOO_FEW, message)
    return RetrainOutcome(NOTHING_NEW, "No labelled photo is new.")


def create_held_outcome(image_count: int) -> RetrainOutcome:
    """Return the outcome of a poll that held a batch of `image_count` images."""
    return RetrainOutcome(HELD, f"A batch of {image_count} photos is held for review.")


def create_gate_outcome(session: PollSession) -> RetrainOutcome:
    """Read the gate's decision from the registry, where a sweep and a warm start both store it."""
    challenger = find_latest_challenger(session.registry)
    assert challenger
    version = str(challenger.version)
    reason = challenger.tags[get_verdict_tag(CHAMPION)]
    if session.registry.get_aliases().get(CHAMPION) == version:
        return RetrainOutcome(PROMOTED, f"Version {version} is the champion: {reason}.")
    verb = "replace" if session.champion_version else "become"
    return RetrainOutcome(KEPT, f"Version {version} does not {verb} the champion: {reason}.")


def create_notes(session: PollSession, status: str, manifest: Manifest) -> list[str]:
    """List what needs a person's attention after a poll that ended with `status`."""
    inbox = session.inbox
    notes = [_get_rejection_note(session, status)]
    if inbox.unsettled_count:
        notes.append(
            f"{inbox.unsettled_count} files wait until nothing has touched them for "
            f"{session.settings.retrain.settle}."
        )
    for batch in inbox.state.held_batches:
        notes.append(
            f"{len(batch.fingerprints)} photos are held: {batch.reason}. Put them right in the "
            "inbox, or run `plantlab retrain --accept`."
        )
    for files, reason in summarize_rejections(inbox.get_unusable_files(), MAX_DISPLAYED_REASONS):
        notes.append(f"{files} cannot be used: {reason.rstrip('.')}.")
    pending_count = len(inbox.queue.get_pending(manifest))
    if pending_count:
        notes.append(
            f"{pending_count} photos await labels; run `plantlab review`, or open "
            f"{inbox.queue.page_path}."
        )
    notes.append(format_held_summary(inbox.queue, manifest))
    return [note for note in notes if note]


def _get_rejection_note(session: PollSession, status: str) -> str:
    """Query the registry only after a gate decision: a failed poll may not be able to reach it."""
    if status == PROMOTED:
        return ""
    if status == KEPT and not session.champion_version:
        return format_rejection_note(session.registry)
    return session.rejection_note
