"""Which inbox files have been processed, and with what result.

A file's address is `<origin>/<path>`. Its fingerprint changes with its content or its annotations.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from tasks.common.workspace import Workspace
from tasks.datasets.state_files import INGESTION_STATE, read_state_file, write_state_file


@dataclass(frozen=True)
class HeldBatch:
    """Labeled inbox images that are not ingested until a person corrects or accepts them."""

    reason: str
    fingerprints: dict[str, str]  # by address
    queue_hashes: list[str]  # of its images that are in the review queue

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"reason": self.reason, "marks": self.fingerprints, "hashes": self.queue_hashes}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "HeldBatch":
        """Read the stored form. Format 1 has no hashes."""
        return cls(values["reason"], values["marks"], values.get("hashes", []))


@dataclass
class IngestionState:
    """The persistent record of the inbox. Each dictionary is keyed by address."""

    fingerprints: dict[str, str] = field(default_factory=dict)  # when the file was processed
    dataset_hashes: dict[str, str] = field(default_factory=dict)  # of files in the dataset
    queue_hashes: dict[str, str] = field(default_factory=dict)  # of files in the review queue
    rejection_reasons: dict[str, str] = field(default_factory=dict)
    held_batches: list[HeldBatch] = field(default_factory=list)
    # The dataset versions whose labels a person confirmed with `retrain --accept`.
    accepted_versions: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, workspace: Workspace) -> "IngestionState":
        """Return the saved state; an empty one before the first poll."""
        values = read_state_file(workspace, INGESTION_STATE)
        return cls(
            fingerprints=values.get("taken", {}),
            dataset_hashes=values.get("hashes", {}),
            queue_hashes=values.get("queued", {}),
            rejection_reasons=values.get("refused", {}),
            held_batches=[HeldBatch.from_dict(batch) for batch in values.get("held", [])],
            accepted_versions=values.get("accepted", []),
        )

    def save(self, workspace: Workspace) -> None:
        """Replace the saved state."""
        values = {
            "taken": self.fingerprints,
            "hashes": self.dataset_hashes,
            "queued": self.queue_hashes,
            "refused": self.rejection_reasons,
            "held": [batch.to_dict() for batch in self.held_batches],
            "accepted": self.accepted_versions,
        }
        write_state_file(workspace, INGESTION_STATE, values)

    def is_processed(self, address: str, fingerprint: str) -> bool:
        """Return whether the file at `address` was processed when it had `fingerprint`."""
        return self.fingerprints.get(address) == fingerprint

    def get_held_hashes(self) -> set[str]:
        """Return the hashes of the review queue's images that are in a held batch."""
        return {sha256 for batch in self.held_batches for sha256 in batch.queue_hashes}

    def reset_missing_files(
        self, stored_hashes: Container[str], queued_hashes: Container[str]
    ) -> None:
        """Mark as unprocessed each file that the dataset or the queue should have, and lacks."""
        missing_addresses = [
            address
            for address, sha256 in (self.dataset_hashes | self.queue_hashes).items()
            if sha256
            and sha256 not in stored_hashes
            and address not in self.rejection_reasons
            and not (address in self.queue_hashes and sha256 in queued_hashes)
        ]
        for address in missing_addresses:
            self.dataset_hashes.pop(address, None)
            self.queue_hashes.pop(address, None)
            while address:  # an archive's address is a prefix of its members'
                self.fingerprints.pop(address, None)
                address = address.rpartition("/")[0]
