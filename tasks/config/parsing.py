"""Parse YAML and convert it to dataclasses, with errors that name the offending key."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML, YAMLError

from plantmodels.common.errors import PlantlabError, format_suggestion

ConfigTree = dict[str, Any]
Config = TypeVar("Config")


def parse_yaml(source: Path | str, source_name: str) -> Any:
    """Parse a file or a string as DVC does.

    That is YAML 1.2, in which 1e-4 is a number and a duplicate key is an error.
    """
    try:
        return deepcopy(_parse_content(source.read_bytes() if isinstance(source, Path) else source))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        position = f" at line {mark.line + 1}" if mark and isinstance(source, Path) else ""
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        raise PlantlabError(f"{source_name} is not valid YAML{position}: {problem}.") from error


def parse_mapping(value: Any, key_path: str) -> ConfigTree:
    """Return `value` if it is a mapping, or an empty one if it is None."""
    if value is not None and not isinstance(value, dict):
        raise PlantlabError(f"{key_path} must hold keys with values, not '{value}'.")
    return value or {}


def validate_keys(
    values: Any, known_keys: Collection[str], key_path: str, source_name: str
) -> None:
    """Raise unless `values` is None or a mapping whose keys are all in `known_keys`.

    `key_path` is the dotted path of `values`, which is empty at the top level.
    """
    for key in parse_mapping(values, key_path):
        if key not in known_keys:
            full_key = f"{key_path}.{key}" if key_path else key
            suggestion = format_suggestion(str(key), known_keys)
            raise PlantlabError(f"{source_name} has an unknown key '{full_key}'; {suggestion}")


def get_field_names(*config_classes: type) -> list[str]:
    """Return the field names of the dataclasses, which are their keys in `params.yaml`."""
    all_fields = [field for config_class in config_classes for field in fields(config_class)]
    return [field.name for field in all_fields if field.init]


def build_config(config_class: type[Config], values: ConfigTree, key_path: str) -> Config:
    """Create a `config_class` from `values`, coercing types and ignoring other keys."""
    # Imported here, so that callers that only parse YAML do not load pydantic.
    from pydantic import ValidationError

    try:
        adapter = _create_type_adapter(config_class)  # type: ignore[arg-type]
        return adapter.validate_python(values)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(part for part in details["loc"] if isinstance(part, str))
        if details["type"] == "missing":
            raise PlantlabError(f"In {key_path}, {key} is missing.") from error
        expectation = details["msg"].replace("Input should", "it should").replace("tuple", "list")
        raise PlantlabError(
            f"In {key_path}, {key} is {details['input']!r}, but {expectation}."
        ) from error
    except PlantlabError as error:
        raise PlantlabError(f"In {key_path}, {error}") from error


@lru_cache(maxsize=64)  # a flow reads `params.yaml` many times, and each parse takes 0.1 s
def _parse_content(content: bytes | str) -> Any:
    return YAML(typ="safe", pure=True).load(content)


@cache
def _create_type_adapter(config_class: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(config_class)
