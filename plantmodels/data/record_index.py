"""Lookup of the stored images that a user refers to."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.common.iterables import group_by
from plantmodels.data.crops import get_photo_path
from plantmodels.data.labels.annotation_files import AnnotationFile, read_annotation_file
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.manifest import ImageRecord
from plantmodels.data.sources import format_path, read_file_bytes

MIN_HASH_PREFIX_LENGTH = 8


class RecordIndex:
    """Finds records by a path or hash prefix from `data list`, or by a local file's contents."""

    def __init__(self, records: list[ImageRecord]) -> None:
        self.records = records
        self._records_by_key = defaultdict(list)
        for record in records:
            for key in (record.sha256, record.path, *record.duplicate_paths):
                self._records_by_key[key].append(record)
        self.path_index = PathIndex(self._records_by_key)
        crops = [record for record in records if record.photo_sha256]
        self._crops_by_photo = group_by(crops, lambda record: record.photo_sha256)
        self._crops_by_photo |= group_by(crops, lambda record: get_photo_path(record.path))
        self._photo_index = PathIndex(self._crops_by_photo)

    def find_record(self, reference: str, keys: list[str] | None = None) -> ImageRecord:
        """Return the one record that `reference` identifies, or raise `PlantlabError`.

        `keys` are the stored paths or hashes that `reference` matches, if already resolved.
        """
        if keys is None:
            keys = self.path_index.find_paths(reference)
        matches = {record for key in keys for record in self._records_by_key[key]}
        if not matches and len(reference) >= MIN_HASH_PREFIX_LENGTH:
            prefix = reference.lower()
            matches = {record for record in self.records if record.sha256.startswith(prefix)}
        if not matches:
            raise PlantlabError(
                f"The dataset has no photo '{reference}'; see `plantlab data list`."
            )
        if len(matches) > 1:
            raise PlantlabError(
                f"'{reference}' could be {len(matches)} photos; name one by its sha256."
            )
        return matches.pop()

    def select_records(
        self, references: Iterable[str], label: str | None, origin: str | None
    ) -> list[ImageRecord]:
        """Return the records that match all the given criteria, or raise if there is none."""
        records = [record for name in references for record in self._resolve_reference(name)]
        records = records or self.records
        criteria = []
        if label:
            labels = self.match_labels(label)
            records = [record for record in records if labels.intersection(record.labels)]
            criteria.append(f"the class '{label}'")
        if origin:
            spellings = {origin.rstrip("/"), format_path(Path(origin).expanduser().resolve())}
            records = [record for record in records if record.origin in spellings]
            criteria.append(f"the origin '{origin}'")
        if not records:
            selection = " and ".join(criteria) or "the selection"
            raise PlantlabError(
                f"No photo of the dataset matches {selection}; see `plantlab data list`."
            )
        return records

    def read_labels_and_columns(
        self, annotation_file: AnnotationFile
    ) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
        """Return the labels in `annotation_file`, and the other columns of its labeled rows."""
        labels: dict[str, str] = {}
        columns = {}
        for row in read_annotation_file(annotation_file, "label", self.path_index):
            label = row.values.get("label")
            if not label:
                continue
            record = self.find_record(row.file_reference, row.paths)
            columns[record.sha256] = row.columns
            previous_label = labels.setdefault(record.sha256, label)
            if normalize_name(previous_label) != normalize_name(label):
                raise PlantlabError(
                    f"Line {row.line_number} of {annotation_file.name} labels "
                    f"'{row.file_reference}' {label}, and another {previous_label}; keep one, "
                    f"or write both in one cell as '{previous_label};{label}'."
                )
        return labels, columns

    def match_labels(self, label: str) -> set[str]:
        """Return `label` if it is a class, and otherwise the classes that it is a spelling of."""
        classes = {name for record in self.records for name in record.labels if name}
        if label in classes:
            return {label}
        matches = {name for name in classes if normalize_name(name) == normalize_name(label)}
        if not matches:
            raise PlantlabError(f"There is no class '{label}'; {format_suggestion(label, classes)}")
        return matches

    def _resolve_reference(self, reference: str) -> list[ImageRecord]:
        """Return the image that `reference` identifies, or else the crops of that photo."""
        path = Path(reference)
        if path.is_file():
            keys = photo_keys = [hashlib.sha256(read_file_bytes(path)).hexdigest()]
        else:
            reference = format_path(reference)
            keys = self.path_index.find_paths(reference)
            photo_keys = self._photo_index.find_paths(reference)
        crops = [crop for key in photo_keys for crop in self._crops_by_photo.get(key, ())]
        if not crops or any(self._records_by_key.get(key) for key in keys):
            return [self.find_record(reference, keys)]
        photo_count = len({crop.photo_sha256 for crop in crops})
        if photo_count > 1:
            raise PlantlabError(
                f"'{reference}' could be {photo_count} photos; name one by its photo_sha256."
            )
        return crops
