"""Assessment of the leaks that grouping cannot rule out for newly added images."""

from dataclasses import dataclass

from plantmodels.data.cache import PixelCache
from plantmodels.data.deduplication.bursts import get_stratum
from plantmodels.data.deduplication.colors import compute_color_descriptors
from plantmodels.data.deduplication.sequences import (
    AdjacentPair,
    find_adjacent_pairs,
    find_unordered_indices,
)
from plantmodels.data.deduplication.signatures import SIGNATURE_SPEC
from plantmodels.data.manifest import EXCLUDED, Manifest
from plantmodels.data.splitting.hold_outs import are_separated


@dataclass(frozen=True)
class LeakRisks:
    """Counts of the new images that may leak undetected."""

    unidentified_count: int = 0  # new images without a leaf id
    unordered_count: int = 0  # those of them without a capture time or camera-order name
    cut_burst_count: int = 0  # adjacent pairs that probably show one leaf, in different splits

    def format_warnings(self) -> list[str]:
        """Return one message for each risk that is present."""
        warnings = []
        if self.unordered_count:
            warnings.append(
                f"{self.unordered_count} new photos have no id, capture time or camera-order name, "
                "so most repeated shots of their leaves cannot be detected."
            )
        if self.cut_burst_count:
            warnings.append(
                f"{self.cut_burst_count} pairs of consecutive photos may each show one leaf, but "
                "are in different splits."
            )
        if self.unidentified_count:
            warnings.append(
                f"{self.unidentified_count} new photos have no leaf id. A leaf that was "
                "photographed again out of sequence cannot be detected, and makes scores too "
                "high; give ids with --groups."
            )
        return warnings


def assess_leak_risks(
    previous_manifest: Manifest, manifest: Manifest, cache: PixelCache
) -> LeakRisks:
    """Return the risks of the images that `manifest` adds to `previous_manifest`."""
    previous_hashes = {record.sha256 for record in previous_manifest.all_records}
    new_records = [
        record
        for record in manifest.all_records  # a cropped photo stands for its crops
        if record.sha256 not in previous_hashes
        and record.split != EXCLUDED
        and not record.photo_sha256
    ]
    unidentified_hashes = {record.sha256 for record in new_records if not record.leaf_ids}
    if not unidentified_hashes:
        return LeakRisks()

    strata = set(map(get_stratum, new_records))
    records = [record for record in manifest.all_records if get_stratum(record) in strata]
    colors = compute_color_descriptors(cache.load_features(records, SIGNATURE_SPEC))
    adjacent_pairs = list(find_adjacent_pairs(records, colors))
    unordered_indices = find_unordered_indices(records, adjacent_pairs)
    unordered_hashes = {records[index].sha256 for index in unordered_indices}

    def is_cut_burst(pair: AdjacentPair) -> bool:
        first = records[pair.first]
        second = records[pair.second]
        return (
            pair.is_burst
            and first.split != second.split
            and not are_separated(first, second, manifest.hold_outs)
            and EXCLUDED not in (first.split, second.split)
            and not unidentified_hashes.isdisjoint((first.sha256, second.sha256))
        )

    return LeakRisks(
        unidentified_count=len(unidentified_hashes),
        unordered_count=len(unordered_hashes & unidentified_hashes),
        cut_burst_count=sum(map(is_cut_burst, adjacent_pairs)),
    )
