"""Add a field to a config dataclass without changing the identity of stored runs."""

from dataclasses import field, fields
from typing import Any, TypeVar

Value = TypeVar("Value")

_IS_ADDED_KEY = "is_added"


def add_field(default: Value) -> Value:
    """Declare a dataclass field that is left out of every identity while it equals `default`.

    `default` must give the behavior from before the field existed, and must never change.
    """
    return field(default=default, metadata={_IS_ADDED_KEY: True})


def get_identity_values(config: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `config` by name, without added fields at their default.

    Run keys, checkpoints and interrupted flows are matched by these values.
    """
    return {
        item.name: getattr(config, item.name)
        for item in fields(config)
        if not (item.metadata.get(_IS_ADDED_KEY) and getattr(config, item.name) == item.default)
    }
