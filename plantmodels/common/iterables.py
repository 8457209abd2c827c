"""Grouping and interleaving of iterables by a key function."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import count
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return `items` by `key`. Both the keys and their items keep the input order."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_by_keys(
    items: Iterable[Item], get_keys: Callable[[Item], Iterable[str]]
) -> dict[str, list[Item]]:
    """Return `items` by sorted key. An item with several keys is in several lists."""
    groups = defaultdict(list)
    for item in items:
        for key in get_keys(item):
            groups[key].append(item)
    return dict(sorted(groups.items()))


def interleave_by_key(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[Item]:
    """Return `items` in round-robin order: the first of each `key`, then the second, and so on."""
    counters: dict[Hashable, count[int]] = defaultdict(count)
    return sorted(items, key=lambda item: next(counters[key(item)]))
