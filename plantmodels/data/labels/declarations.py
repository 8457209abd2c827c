"""Decide which names are classes, and hold the files whose names are not."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from plantmodels.common.errors import PlantlabError
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.classes import ClassResolution, resolve_class_names
from plantmodels.data.labels.multi_label import split_label_list
from plantmodels.data.labels.names import get_canonical_name, normalize_name
from plantmodels.data.labels.placeholders import is_placeholder
from plantmodels.data.labels.source_annotations import SourceAnnotations
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import is_image_path

# The names that could be one file's class, in order of precedence.
ClassCandidates = tuple[str, ...]
MAX_DISPLAYED_NAMES = 4


@dataclass(frozen=True)
class ClassPolicy:
    """The declared classes, and what happens to any other name.

    `new_classes` is "hold" by default, "validate" when a user adds a first version, and "accept"
    for a public dataset.
    """

    manifest: Manifest
    config: DataConfig
    new_classes: Literal["hold", "validate", "accept"] = "hold"

    @classmethod
    def for_command(
        cls, manifest: Manifest, config: DataConfig, accepted_classes: Sequence[str] = ()
    ) -> "ClassPolicy":
        """Create the policy for a source that a user adds, declaring `accepted_classes`."""
        has_classes = manifest.records or config.classes
        config = replace(config, classes=(*config.classes, *accepted_classes))
        return cls(manifest, config, "hold" if has_classes else "validate")

    @cached_property
    def declared_names(self) -> set[str]:
        """The classes and aliases, as the manifest and the configuration spell them."""
        aliases = self.config.aliases
        return {*self.manifest.classes, *self.config.classes, *aliases, *aliases.values()}

    def select_declared(self, names: Iterable[str]) -> dict[str, str]:
        """Return the class of each of `names` that resolves to a declared one."""
        return replace(self, new_classes="hold").resolve_names(Counter(names)).classes

    def resolve_names(self, name_counts: Counter[str]) -> ClassResolution:
        """Resolve each name in `name_counts` to a class, creating one if the policy allows it."""
        return resolve_class_names(
            name_counts,
            self.manifest,
            self.config.aliases,
            self.config.classes,
            allow_new=self.new_classes != "hold",
        )


def assign_classes(
    annotations: SourceAnnotations, candidates: Mapping[str, ClassCandidates], policy: ClassPolicy
) -> None:
    """Record the class and domain of each path in `candidates`, or the reason why it is held."""
    image_candidates = {path: names for path, names in candidates.items() if is_image_path(path)}
    name_counts = Counter(name for names in image_candidates.values() for name in names)
    # The names of other files are resolved too, but add nothing to a spelling's frequency.
    name_counts.update({name: 0 for names in candidates.values() for name in names})
    resolution = policy.resolve_names(name_counts)
    if policy.new_classes == "validate":
        resolution = _hold_invalid_classes(resolution, annotations, image_candidates, policy)

    hold_reasons = {
        names: _get_hold_reason(names, resolution, policy.config)
        for names in set(candidates.values())
    }
    known_domains = set(policy.manifest.domains)
    for path, names in candidates.items():
        domain = annotations.domains.get(path, policy.config.domain)
        if domain not in known_domains:
            domain = get_canonical_name(domain, known_domains)
            known_domains.add(domain)
        annotations.domains[path] = domain
        if hold_reasons[names]:
            annotations.held_files[path] = names
            annotations.rejected_files[path] = hold_reasons[names]
        else:
            source_label = next(name for name in names if name in resolution.classes)
            annotations.source_labels[path] = source_label
            annotations.labels[path] = resolution.classes[source_label]
            if source_label in resolution.additional_classes:
                annotations.additional_labels[path] = resolution.additional_classes[source_label]


def resolve_declared_labels(
    labels: Mapping[str, str], policy: ClassPolicy, file_name: str
) -> dict[str, tuple[str, ...]]:
    """Replace each value of `labels`, read from `file_name`, by its declared classes.

    Raises:
        PlantlabError: if a value resolves to no declared class.
    """
    resolution = replace(policy, new_classes="hold").resolve_names(Counter(labels.values()))
    undeclared_names = sorted(set(labels.values()) - resolution.classes.keys())
    if undeclared_names:
        raise PlantlabError(
            f"Nothing was relabelled: {file_name} has labels that are not declared classes "
            f"({format_names(undeclared_names)}); correct or clear those cells, or list a new "
            "class under data.classes in params.yaml."
        )
    return {key: resolution.get_classes(name) for key, name in labels.items()}


def validate_multiple_classes(annotations: SourceAnnotations, policy: ClassPolicy) -> None:
    """Reject a first version whose only class is undeclared: it may be any directory's name."""
    if policy.new_classes != "validate":
        return
    image_paths = list(filter(is_image_path, annotations.labels))
    source_labels = {annotations.source_labels[path] for path in image_paths}
    classes = {label for path in image_paths for label in annotations.get_labels(path)}
    if len(classes) != 1 or policy.select_declared(source_labels):
        return
    held_names = sorted({candidates[0] for candidates in annotations.held_files.values()})
    held_clause = f" besides the held {format_names(held_names)}" if held_names else ""
    raise PlantlabError(
        f"The images have only one class ({classes.pop()}){held_clause}; pass a directory with "
        "one subdirectory per class or a --labels file, or list all the classes under "
        "data.classes in params.yaml if the others come later."
    )


def format_names(names: Sequence[str], separator: str = ", ") -> str:
    """Quote and join the first `MAX_DISPLAYED_NAMES` of `names`, and count the rest."""
    quoted_names = separator.join(f"'{name}'" for name in names[:MAX_DISPLAYED_NAMES])
    omitted_count = len(names) - MAX_DISPLAYED_NAMES
    return f"{quoted_names} and {omitted_count} more" if omitted_count > 0 else quoted_names


def _get_hold_reason(
    names: ClassCandidates, resolution: ClassResolution, config: DataConfig
) -> str:
    """Return why a file with the candidates `names` is held; empty if it has a class."""
    classes = sorted({resolution.classes[name] for name in names if name in resolution.classes})
    if len(classes) > 1 and config.class_folder == "auto":
        return f"held, since its folders name the classes {format_names(classes, ' and ')}"
    if classes:
        return ""
    for name in names:
        if name in resolution.hold_reasons:
            return resolution.hold_reasons[name]
    return f"held, since {format_names(names, ' or ')} is not a declared class"


def _hold_invalid_classes(
    resolution: ClassResolution,
    annotations: SourceAnnotations,
    image_candidates: Mapping[str, ClassCandidates],
    policy: ClassPolicy,
) -> ClassResolution:
    """Hold the placeholders, and the classes that have no training image."""
    held_out_splits = ("val", "test") if policy.config.split.supplied == "keep" else ()
    trainable_classes = {
        label
        for path, names in image_candidates.items()
        if annotations.supplied_splits.get(path) not in held_out_splits
        for name in names
        for label in resolution.get_classes(name)
    }
    all_names = {name for names in image_candidates.values() for name in names}
    declared_keys = set(map(normalize_name, policy.declared_names))
    reasons = dict(resolution.hold_reasons)
    for name in all_names:
        if normalize_name(name) in declared_keys:
            continue
        if any(is_placeholder(part, all_names) for part in split_label_list(name)):
            reasons[name] = f"held, since '{name}' is a placeholder for unlabelled photos"
        elif not trainable_classes.issuperset(resolution.get_classes(name)):
            reasons[name] = (
                f"held, since '{name}' occurs only among the held-out (val, test) photos"
            )
    classes = {name: label for name, label in resolution.classes.items() if name not in reasons}
    return replace(resolution, classes=classes, hold_reasons=reasons)
