"""Parse and format a label that names several classes, such as `rust;scab`.

The first class is the predominant one. In this form, a label passes through annotation files, the
review queue and `data list` as one string.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from plantmodels.data.labels.healthy_classes import is_healthy_name
from plantmodels.data.labels.names import normalize_name, split_words

LABEL_SEPARATOR = ";"
LIST_SEPARATOR_PATTERN = re.compile(r"[;|]")
# These also occur within one name, as in `Pepper, bell`. A comma between digits is a decimal point.
AMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"\s+and\s+|\s*(?:[+&/]|(?<!\d),|,(?!\d))\s*|\s+")
MAX_AMBIGUOUS_NAME_LENGTH = 300


def join_labels(names: Iterable[str]) -> str:
    """Return the label for the classes `names`, without repetitions."""
    return LABEL_SEPARATOR.join(dict.fromkeys(names))


def split_label_list(label: str) -> list[str]:
    """Return the names that `;` or `|` separate in `label`."""
    if not LIST_SEPARATOR_PATTERN.search(label):
        return [label]
    return list(filter(None, map(str.strip, LIST_SEPARATOR_PATTERN.split(label)))) or [label]


def is_same_label(first: str, second: str) -> bool:
    """Return whether two labels are equal up to spelling, and to the order of their classes.

    `rust;scab` equals `rust scab`, which earlier releases stored for the same row.
    """
    if LIST_SEPARATOR_PATTERN.search(first + second):
        return _get_word_key(first) == _get_word_key(second)
    return first == second or normalize_name(first) == normalize_name(second)


def split_labels(
    labels: Iterable[str], declared_names: Iterable[str], allow_new: bool
) -> dict[str, tuple[str, ...]]:
    """Return the class names in each of `labels`.

    One of `declared_names` is never split, and it takes the place of a list of its own words. A
    comma or a space separates only names that are classes: declared ones, or with `allow_new`
    those that occur by themselves in `labels`.
    """
    declared_names = sorted(declared_names)
    declared_keys = set(map(normalize_name, declared_names))
    declared_by_words = {_get_word_key(name): name for name in declared_names}
    names_by_label = {label: split_label_list(label) for label in labels}
    class_keys = set(declared_keys)
    if allow_new:
        class_keys.update(
            normalize_name(name) for names in names_by_label.values() for name in names
        )

    def is_disease(name: str) -> bool:
        return normalize_name(name) in class_keys and not is_healthy_name(name)

    @cache
    def split_name(name: str) -> tuple[str, ...]:
        if normalize_name(name) in declared_keys or len(name) > MAX_AMBIGUOUS_NAME_LENGTH:
            return (name,)
        for separator in AMBIGUOUS_SEPARATOR_PATTERN.finditer(name):
            head = name[: separator.start()]
            if is_disease(head):
                tail = split_name(name[separator.end() :])
                if head not in tail and all(map(is_disease, tail)):
                    return (head, *tail)
        return (name,)

    def split_label(label: str, names: list[str]) -> tuple[str, ...]:
        if normalize_name(label) in declared_keys:
            return (label,)
        if len(names) > 1 and _get_word_key(label) in declared_by_words:
            return (declared_by_words[_get_word_key(label)],)
        return tuple(part for name in names for part in split_name(name))

    return {label: split_label(label, names) for label, names in names_by_label.items()}


def find_joined_classes(classes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the parts of each of `classes` whose name joins others, as `rust scab` does."""
    names_by_class = split_labels(classes, (), allow_new=True)
    return {name: parts for name, parts in names_by_class.items() if len(parts) > 1}


def _get_word_key(label: str) -> tuple[str, ...]:
    return tuple(sorted(split_words(LIST_SEPARATOR_PATTERN.sub(" ", label))))
