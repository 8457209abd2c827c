"""Rank the review queue and find likely wrong labels, on a thread, while the page is in use."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from plantmodels.common.errors import PlantlabError
from plantmodels.common.iterables import group_by
from plantmodels.data.manifest import Manifest
from tasks.common.formatting import format_error
from tasks.common.workspace import Workspace
from tasks.labeling.snapshot import ReviewSnapshot

if TYPE_CHECKING:
    from plantmodels.audit.probes import SuspectLabel

logger = logging.getLogger(__name__)

NO_CHAMPION_NOTE = "There is no champion yet, so the order is random and nothing is suggested."
RANKING_NOTE = "The model is ranking the queue. You can label meanwhile."
CHECKING_NOTE = "Looking for likely wrong labels among the training photos…"


class BackgroundAnalysis:
    """The latest results of the two analyses. Other threads may read its attributes."""

    def __init__(self, workspace: Workspace) -> None:
        self.suspects: list[SuspectLabel] = []
        self.notes: dict[str, str] = {"queue": "", "check": ""}  # by the page's list
        self._workspace = workspace
        self._lock = threading.Lock()
        self._is_requested = False
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def request_update(self) -> None:
        """Run the analyses on the current dataset, after any run that is in progress."""
        with self._lock:
            self._is_requested = True
            self.notes["check"] = CHECKING_NOTE
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_requests, daemon=True)
                self._thread.start()

    def _run_requests(self) -> None:
        while self._take_request():
            self._run_step("queue", "The queue was not ranked.", self._rank_queue)
            self._run_step("check", "The labels were not checked.", self._check_labels)

    def _take_request(self) -> bool:
        with self._lock:
            is_requested = self._is_requested
            self._is_requested = False
            if not is_requested:
                self._thread = None
            return is_requested

    def _run_step(
        self, list_name: str, failure_note: str, step: Callable[[ReviewSnapshot], str]
    ) -> None:
        """Show the note that `step` returns, or its error: labeling needs neither analysis."""
        try:
            self.notes[list_name] = step(ReviewSnapshot.load(self._workspace))
        except Exception as error:
            self.notes[list_name] = f"{failure_note} {format_error(error)}"
            if threading.main_thread().is_alive():  # thread pools refuse work during the exit
                logger.warning("%s", self.notes[list_name])

    def _rank_queue(self, snapshot: ReviewSnapshot) -> str:
        from tasks.registry.onnx_location import uses_embedded_registry
        from tasks.services.mlflow_store import get_database_path

        queue = snapshot.queue
        queue.publish(snapshot.manifest)  # the static page and the sheet, after `review SOURCE`
        if not queue.get_pending(snapshot.manifest):
            return ""
        # Opening the registry would create its database, which takes seconds.
        if uses_embedded_registry() and not get_database_path(self._workspace).exists():
            return NO_CHAMPION_NOTE

        from tasks.registry.model_registry import CHAMPION, open_registry
        from tasks.retraining.screening import rank_with_version

        registry = open_registry(self._workspace)
        version = registry.get_aliases().get(CHAMPION)
        if not version:
            return NO_CHAMPION_NOTE
        if queue.list_unranked_hashes(version, snapshot.manifest):
            self.notes["queue"] = RANKING_NOTE
            rank_with_version(queue, registry, version, snapshot.manifest)
            queue.publish(snapshot.store.load_manifest())
        return ""

    def _check_labels(self, snapshot: ReviewSnapshot) -> str:
        self.notes["check"] = CHECKING_NOTE
        self.suspects = find_training_suspects(self._workspace, snapshot.manifest)
        return ""


def find_training_suspects(workspace: Workspace, manifest: Manifest) -> list["SuspectLabel"]:
    """Return the likely wrong labels of the `train` split, the most confident first.

    Held-out images are neither offered nor fitted on. Correcting only those that a model disputes
    would raise every score, and their labels must not decide which training labels change.
    """
    training_records = manifest.get_split("train")
    if not training_records:
        raise PlantlabError("The dataset has no training photos yet.")

    from plantmodels.audit.probes import can_fit_probes, find_suspect_labels
    from tasks.storage.store_selection import open_pixel_cache

    records_by_domain = group_by(training_records, lambda record: record.domain)
    domains = list(filter(can_fit_probes, records_by_domain.values()))
    if not domains:
        raise PlantlabError(f"{len(training_records)} training photos are too few to compare.")
    cache = open_pixel_cache(workspace)
    results = [find_suspect_labels(records, cache) for records in domains]
    suspects = [suspect for result in results for suspect in result.suspects]
    return sorted(suspects, key=lambda suspect: -suspect.confidence)
