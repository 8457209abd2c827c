"""Derive a network's config dataclass from the signature of its factory."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import partial, reduce
from inspect import Parameter
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from plantmodels.common.errors import PlantlabError
from plantmodels.config import TrainingConfig

CODE_HASH_KEY = "code_hash"
SUPPLIED_PARAMETER_NAMES = ("num_classes", "image_size", "pretrained")
# Keys that a network's settings share a mapping with, in `params.yaml` or in `create_model`.
RESERVED_KEYS = {"name", "network", "overlay", CODE_HASH_KEY}
SCALAR_TYPES = (bool, int, float, str, NoneType)
KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class CustomConfig:
    """The base class of a factory's settings, which are hashable and survive JSON.

    `code_hash` cannot be set. As a field, it is part of a run's identity and of a saved model.
    """

    code_hash: str = field(init=False)

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if not _is_plain_value(value):
                raise PlantlabError(
                    f"{key} is {value!r}, but it must be a number, a string, a boolean, null or "
                    "a list of those."
                )
            object.__setattr__(self, key, _convert_sequences(value, tuple))


def create_config_class(name: str, parameters: Mapping[str, Parameter], code_hash: str) -> type:
    """Return a dataclass with `pretrained`, the settings among `parameters`, and `code_hash`."""
    pretrained = parameters.get("pretrained")
    is_pretrained = pretrained is not None and bool(pretrained.default)  # or it has no default
    specs: list[tuple[str, Any, Any]] = [("pretrained", bool, field(default=is_pretrained))]
    reserved_keys = RESERVED_KEYS | {item.name for item in fields(TrainingConfig)}
    for key, parameter in parameters.items():
        is_required = parameter.default is Parameter.empty
        if key in SUPPLIED_PARAMETER_NAMES or parameter.kind not in KEYWORD_KINDS:
            continue
        if not is_required and not _is_plain_value(parameter.default):
            continue  # such as `activation=nn.ReLU`, which keeps its default
        if key in reserved_keys:
            raise PlantlabError(
                f"The parameter '{key}' of '{name}' has the name of one of plantlab's settings; "
                "rename it."
            )
        default = _convert_sequences(parameter.default, tuple)
        setting_type = _convert_annotation(parameter.annotation)
        if setting_type is Any and default is not None and not is_required:
            setting_type = _convert_annotation(type(default))
        elif default is None and setting_type is not Any:
            setting_type |= None
        specs.append((key, setting_type, field() if is_required else field(default=default)))
    specs.append((CODE_HASH_KEY, str, field(init=False, default_factory=partial(str, code_hash))))
    return make_dataclass("FactoryConfig", specs, bases=(CustomConfig,), frozen=True, kw_only=True)


def to_factory_arguments(config: Any, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Return the settings in `config` that `parameters` has, as lists where it declares those."""
    arguments = {key: value for key, value in vars(config).items() if key in parameters}
    for key, value in arguments.items():
        annotation = parameters[key].annotation
        declared_types = [type(parameters[key].default), annotation, *get_args(annotation)]
        if any((get_origin(declared) or declared) is list for declared in declared_types):
            arguments[key] = _convert_sequences(value, list)
    return arguments


def _convert_annotation(annotation: Any) -> Any:
    """Return the type that validates a setting: `annotation` with tuples for lists, or `Any`."""
    origin = get_origin(annotation) or annotation
    if origin in SCALAR_TYPES or origin in (Literal, Ellipsis):
        return annotation
    arguments = tuple(map(_convert_annotation, get_args(annotation)))
    if origin in (Union, UnionType) and Any not in arguments:
        return reduce(operator.or_, arguments)
    if origin is tuple and arguments:
        return tuple.__class_getitem__(arguments)
    if origin in (tuple, list, Sequence):
        return tuple.__class_getitem__((arguments[0] if arguments else Any, ...))
    return Any


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain_value, value))
    return type(value) in SCALAR_TYPES


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    if isinstance(value, tuple | list):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value
