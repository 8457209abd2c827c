"""The classes that the page offers, and the checks on a new one."""

from collections import Counter
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.classes import find_similar_class
from plantmodels.data.labels.display_names import create_display_names
from plantmodels.data.labels.healthy_classes import find_healthy_classes
from plantmodels.data.labels.multi_label import LIST_SEPARATOR_PATTERN
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.placeholders import is_placeholder
from tasks.labeling.decisions import ReviewDraft
from tasks.labeling.snapshot import ReviewSnapshot

MAX_NAME_LENGTH = 100


def list_classes(snapshot: ReviewSnapshot, draft: ReviewDraft) -> list[str]:
    """Return the declared classes: those of `draft.class_order` first, and the others sorted."""
    policy = snapshot.create_policy(draft)
    configured_names = [*policy.config.classes, *policy.config.aliases.values()]
    classes = {*snapshot.manifest.classes, *policy.select_declared(configured_names).values()}
    ordered_classes = [name for name in draft.class_order if name in classes]
    return ordered_classes + sorted(classes.difference(ordered_classes))


def describe_classes(snapshot: ReviewSnapshot, draft: ReviewDraft) -> list[dict[str, Any]]:
    """Return each class with its readable name and its number key."""
    classes = list_classes(snapshot, draft)
    config = snapshot.config
    healthy_classes = find_healthy_classes(classes, config.healthy, config.aliases)
    display_names = create_display_names(classes, healthy_classes)
    return [
        {
            "label": label,
            "name": display_names[label].text,
            "key": key,
            "is_new": label in draft.new_classes and label not in snapshot.manifest.classes,
        }
        for label, key in zip(classes, assign_number_keys(classes), strict=True)
    ]


def assign_number_keys(classes: list[str]) -> list[str]:
    """Return digits of one width for each of `classes`. A class named `3` gets the key 3."""
    own_numbers = {
        name: int(name) for name in classes if name.isascii() and name.isdigit() and len(name) < 4
    }
    if len(set(own_numbers.values())) < len(own_numbers):  # such as `1` and `01`
        own_numbers = {}
    free_numbers = iter(sorted({*range(1, len(classes) + 1)} - {*own_numbers.values()}))
    numbers = [own_numbers[name] if name in own_numbers else next(free_numbers) for name in classes]
    width = len(str(max(numbers, default=0)))
    return [str(number).zfill(width) for number in numbers]


def inspect_class_name(snapshot: ReviewSnapshot, draft: ReviewDraft, name: str) -> dict[str, Any]:
    """Return the class that `name` denotes or would create, with the warnings for a new one."""
    name = " ".join(name.split())
    if not normalize_name(name) or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise PlantlabError(
            f"{name[:MAX_NAME_LENGTH]!r} is not a class name; type 1 to {MAX_NAME_LENGTH} "
            "printable characters, with a letter or a digit."
        )
    classes = snapshot.create_policy(draft).resolve_names(Counter([name])).get_classes(name)
    if len(classes) > 1 or (not classes and LIST_SEPARATOR_PATTERN.search(name)):
        raise PlantlabError(
            f"“{name}” lists several classes; add each by itself, and give a photo both with "
            "“Pick two”."
        )
    if classes:
        return {"label": classes[0], "is_new": False, "warnings": []}
    warnings = []
    similar_class = find_similar_class(name, list_classes(snapshot, draft))
    if similar_class:
        warnings.append(f"“{name}” is close to the class “{similar_class}”.")
    if is_placeholder(name):
        warnings.append(f"The model would learn “{name}” as a diagnosis. You can skip a photo.")
    key = normalize_name(name)
    decided_hashes = {sha256 for sha256, row in draft.decisions.items() if row.action != "skip"}
    held_count = sum(
        key in map(normalize_name, entry.held_names)
        for sha256, entry in snapshot.entries.items()
        if not entry.is_discarded and sha256 not in decided_hashes
    )
    if held_count:
        warnings.append(
            f"Saving also gives this class to the photos that arrived under this name "
            f"({held_count}), except those that you label or discard first."
        )
    return {"label": name, "is_new": True, "warnings": warnings}
