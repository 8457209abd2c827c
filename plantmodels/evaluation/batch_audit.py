"""Test the labels of the batches that were added since the incumbent's training.

A mislabeled batch also mislabels its part of the gate split, where a challenger that has learned
those labels scores well. The incumbent has seen none of the batch, so all of it can be tested.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plantmodels.data.manifest import ImageRecord
from plantmodels.evaluation.label_agreement import LabelAgreement, LabelSupport
from plantmodels.evaluation.label_noise import detect_label_permutations
from plantmodels.inference.predictions import Predictions

MAX_SAMPLE_SIZE_PER_BATCH = 200


@dataclass(frozen=True)
class BatchSample:
    """Images of the batches from outside the gate split, with the incumbent's predictions.

    They cannot score the challenger, which has seen them.
    """

    records: Sequence[ImageRecord]
    incumbent: Predictions


def select_batch_sample(
    records: Sequence[ImageRecord], batches: Mapping[str, set[str]]
) -> list[ImageRecord]:
    """Return train and validation images of each of `batches`, at most one from each group.

    `records` is in a manifest's order, by hash, so the first ones are a random sample.
    """
    sample = []
    for hashes in batches.values():
        record_by_group = {
            record.group: record
            for record in records
            if record.sha256 in hashes and record.split in ("train", "val")
        }
        sample += list(record_by_group.values())[:MAX_SAMPLE_SIZE_PER_BATCH]
    return sample


def create_batch_masks(
    records: Sequence[ImageRecord], batches: Mapping[str, set[str]]
) -> dict[str, np.ndarray]:
    """Return, for each of `batches`, the boolean mask of its images in `records`."""
    return {
        batch: np.array([record.sha256 in hashes for record in records])
        for batch, hashes in batches.items()
    }


class BatchAudit:
    """The label tests of `batches`, on the gate split `records` and on `sample`."""

    def __init__(
        self,
        records: Sequence[ImageRecord],
        incumbent: Predictions,
        batches: Mapping[str, set[str]],
        sample: BatchSample | None,
    ) -> None:
        self._gate_records = records
        if sample:
            records = [*records, *sample.records]
            incumbent = Predictions.concatenate([incumbent, sample.incumbent])
        self._labels = np.array([record.label for record in records])
        self._incumbent = incumbent
        self._sizes = [len(hashes) for hashes in batches.values()]
        # The tests assume that a label should be the most probable class.
        has_one_label = np.array([not record.additional_labels for record in records])
        self._masks = {
            batch: mask & has_one_label
            for batch, mask in create_batch_masks(records, batches).items()
        }
        agreement = LabelAgreement(records, incumbent)
        self._support = {batch: agreement.assess_batch(mask) for batch, mask in self._masks.items()}

    def find_permuted_batches(self) -> dict[str, str]:
        """Return a finding for each batch whose labels look permuted to the incumbent."""
        findings = {
            batch: detect_label_permutations(self._labels[mask], self._incumbent.select_rows(mask))
            for batch, mask in self._masks.items()
        }
        return {batch: clauses[0] for batch, clauses in findings.items() if clauses}

    def find_contradicted_batches(self, challenger: Predictions) -> dict[str, str]:
        """Return a finding for each batch whose labels neither model predicts beyond chance.

        Correct labels on unfamiliar images can defeat the incumbent, but `challenger` learns them.
        """
        finding = (
            "neither model agrees with its labels beyond chance, although the current model agrees "
            "with those of the domain's other photos"
        )
        agreement = LabelAgreement(self._gate_records, challenger)
        gate_size = len(self._gate_records)
        return {
            batch: finding
            for batch, mask in self._masks.items()
            if self._support[batch] == LabelSupport.CONTRADICTED
            and not agreement.is_above_chance(mask[:gate_size])
        }

    def list_unconfirmed_batches(self) -> list[str]:
        """Return the batches whose labels the incumbent does not confirm, oldest first.

        A batch with reduced agreement is listed only until later batches outweigh it, since it is
        often merely harder, and would otherwise block promotions indefinitely.
        """
        batches = list(self._support)
        return [
            batch
            for index, batch in enumerate(batches)
            if self._support[batch] < LabelSupport.REDUCED
            or (
                self._support[batch] == LabelSupport.REDUCED
                and sum(self._sizes[index + 1 :]) <= self._sizes[index]
            )
        ]
