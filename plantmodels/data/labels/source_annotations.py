"""The labels, ids, domains and splits of a source's files, known before any image is decoded."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class SourceAnnotations:
    """What directory names and annotation files specify. Each mapping is keyed by file path.

    The reasons in `rejected_files` and `unlabeled_files` are stored with the dataset version.
    """

    # The class name as the source spells it, and the dataset class that it resolves to
    source_labels: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    # The dataset classes that a file has besides that in `labels`, sorted
    additional_labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The values of the user's other columns, by column name. An empty value is a blank cell.
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    domains: dict[str, str] = field(default_factory=dict)
    # The split that the user assigned: `train`, `val`, `test`, or empty for none
    supplied_splits: dict[str, str] = field(default_factory=dict)
    leaf_ids: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The reason why each file is not ingested
    rejected_files: dict[str, str] = field(default_factory=dict)
    # The candidate class names of each file whose class is undeclared. All are rejected too.
    held_files: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The reason why each file has no label
    unlabeled_files: dict[str, str] = field(default_factory=dict)
    # The file names in the `--groups` file that match no image
    unmatched_ids: list[str] = field(default_factory=list)
    # For each annotation file in an inbox, the lines that describe how it was parsed
    summaries: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def get_labels(self, path: str) -> tuple[str, ...]:
        """Return all classes of the labeled file `path`, the predominant one first."""
        return (self.labels[path], *self.additional_labels.get(path, ()))

    def update_columns(self, path: str, values: Mapping[str, str]) -> None:
        """Set the columns `values` of `path`. A blank one replaces no value."""
        if values:
            columns = self.columns.get(path, {})
            updates = {name: value or columns.get(name, "") for name, value in values.items()}
            self.columns[path] = columns | updates

    def add_default_columns(self, path: str, values: Mapping[str, str]) -> None:
        """Set those of the columns `values` for which `path` has no value."""
        columns = self.columns.get(path, {})
        self.update_columns(path, {name: values[name] for name in values if not columns.get(name)})
