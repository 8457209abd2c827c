"""Resolve the class names that a source uses to the dataset's classes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from plantmodels.data.labels.multi_label import split_labels
from plantmodels.data.labels.names import is_misspelling, is_similar_name, normalize_name
from plantmodels.data.labels.public_datasets import (
    AI_CHALLENGER_CLASS_MAP,
    PLANTDOC_CLASS_MAP,
    translate_plantdoc_names,
)
from plantmodels.data.manifest import Manifest

PUBLIC_CLASS_KEYS = {
    normalize_name(name)
    for name in (*PLANTDOC_CLASS_MAP.values(), *AI_CHALLENGER_CLASS_MAP.values())
}


@dataclass(frozen=True)
class ClassResolution:
    """The outcome for each class name of a source. Each mapping is keyed by that name."""

    classes: dict[str, str]
    hold_reasons: dict[str, str]
    # The further classes of a name such as `rust;scab`, sorted
    additional_classes: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def get_classes(self, name: str) -> tuple[str, ...]:
        """Return all classes of `name`, the predominant one first; none if it is unresolved."""
        if name not in self.classes:
            return ()
        return (self.classes[name], *self.additional_classes.get(name, ()))


def resolve_class_names(
    name_counts: Counter[str],
    manifest: Manifest,
    aliases: Mapping[str, str],
    declared_classes: Iterable[str] = (),
    allow_new: bool = True,
) -> ClassResolution:
    """Map each name to a class of `manifest`, a target of `aliases` or one of `declared_classes`.

    Any other name is held if it resembles a class. Otherwise it becomes a class if `allow_new` is
    set, and is left out of the result if not. A name that lists several needs a class for each.
    """
    declared_classes = list(declared_classes)
    declared_names = [
        *manifest.classes,
        *manifest.class_renames,
        *aliases,
        *aliases.values(),
        *declared_classes,
    ]
    parts_by_name = split_labels(name_counts, declared_names, allow_new)
    part_counts: Counter[str] = Counter()
    for name, parts in parts_by_name.items():
        part_counts.update(dict.fromkeys(parts, name_counts[name]))
    resolved = _resolve_single_names(part_counts, manifest, aliases, declared_classes, allow_new)

    resolution = ClassResolution({}, {})
    for name, parts in parts_by_name.items():
        reasons = [resolved.hold_reasons[part] for part in parts if part in resolved.hold_reasons]
        if reasons:
            resolution.hold_reasons[name] = reasons[0]
        elif all(part in resolved.classes for part in parts):
            first_class, *other_classes = dict.fromkeys(resolved.classes[part] for part in parts)
            resolution.classes[name] = first_class
            if other_classes:
                resolution.additional_classes[name] = tuple(sorted(other_classes))
    return resolution


def _resolve_single_names(
    name_counts: Counter[str],
    manifest: Manifest,
    aliases: Mapping[str, str],
    declared_classes: Iterable[str],
    allow_new: bool,
) -> ClassResolution:
    existing_classes = set(manifest.classes)
    alias_targets = {normalize_name(name): target for name, target in aliases.items()}
    declared_by_key = {
        normalize_name(name): name for name in (*aliases.values(), *declared_classes)
    }
    classes_by_key = _build_class_index(manifest, set(name_counts))
    known_classes = existing_classes | set(declared_by_key.values())
    unmatched_names = {name for name in name_counts if normalize_name(name) not in classes_by_key}
    translations = translate_plantdoc_names(unmatched_names, known_classes)

    classes = {}
    hold_reasons = {}
    new_classes: list[str] = []
    # The most frequent spelling goes first, so that the rarer misspelling is the one held.
    for name in sorted(name_counts, key=lambda name: (-name_counts[name], name)):
        name_key = normalize_name(name)
        target = alias_targets.get(name_key) or translations.get(name, name)
        target_key = normalize_name(target)
        declared_class = declared_by_key.get(target_key) or declared_by_key.get(name_key)
        if target in existing_classes:
            classes[name] = target
        elif target_key in classes_by_key:
            classes[name] = classes_by_key[target_key]
        elif declared_class:
            classes[name] = declared_class
        else:
            other_names = [*known_classes, *new_classes]
            similar_class = find_similar_class(target, existing_classes, other_names)
            if similar_class:
                hold_reasons[name] = _format_similarity_reason(name, similar_class)
            elif allow_new:
                classes[name] = target
                classes_by_key[target_key] = target
                new_classes.append(target)
    return ClassResolution(classes, hold_reasons)


def find_similar_class(
    name: str, classes: Iterable[str], other_names: Iterable[str] = ()
) -> str | None:
    """Return the class that `name` resembles, or the one of `other_names` that it misspells."""

    def compute_similarity(other: str) -> float:
        return SequenceMatcher(None, normalize_name(name), normalize_name(other)).ratio()

    matches = {other for other in classes if is_similar_name(name, other)}
    matches |= {other for other in other_names if is_misspelling(name, other)}
    if normalize_name(name) in PUBLIC_CLASS_KEYS:  # two public classes differ, however similar
        matches = {other for other in matches if normalize_name(other) not in PUBLIC_CLASS_KEYS}
    return max(sorted(matches), key=compute_similarity, default=None)


def _build_class_index(manifest: Manifest, source_names: set[str]) -> dict[str, str]:
    """Index the classes by their normalized current, PlantVillage and former names."""
    classes_by_key = {normalize_name(name): name for name in reversed(manifest.classes)}
    for name, translation in translate_plantdoc_names(set(manifest.classes), source_names).items():
        classes_by_key.setdefault(normalize_name(translation), name)
    for former_name, name in sorted(manifest.class_renames.items()):
        classes_by_key.setdefault(normalize_name(former_name), name)
    return classes_by_key


def _format_similarity_reason(name: str, similar_class: str) -> str:
    return (
        f"held, since '{name}' is close to the class '{similar_class}'; in params.yaml, "
        "map it under data.aliases if they are the same, or list it under data.classes"
    )
