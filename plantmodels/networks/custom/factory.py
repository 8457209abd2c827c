"""Import a user's factory, and call it. Every import of such code goes through `load_factory`."""

import importlib
import inspect
import logging
from collections.abc import Callable
from functools import reduce
from typing import Any

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.custom.config import create_config_class, to_factory_arguments
from plantmodels.networks.custom.importer import IsolatedImporter
from plantmodels.networks.custom.names import resolve_import_path
from plantmodels.networks.custom.source import Source, find_source
from plantmodels.networks.tracebacks import explain_errors

logger = logging.getLogger(__name__)


class Factory:
    """One version of the factory of the network `name`."""

    def __init__(self, name: str, import_path: str, source: Source) -> None:
        self.name = name
        self.source = source
        self._importer = IsolatedImporter(source)
        module_name, _, attribute_path = import_path.partition(":")
        with (
            explain_errors(f"The network '{name}' cannot be imported"),
            self._importer.activate_modules(),
        ):
            module: Any = importlib.import_module(module_name)
            self._function: Any = reduce(getattr, attribute_path.split("."), module)
        self.parameters = _get_signature(name, self._function).parameters
        self.config_class = create_config_class(name, self.parameters, source.code_hash)

    def create_module(self, config: Any, num_classes: int, image_size: int) -> Any:
        """Return what the factory returns for `config`, an instance of `config_class`."""
        if config.pretrained and "pretrained" not in self.parameters:
            raise PlantlabError(
                f"'{self.name}' has no parameter `pretrained`; set pretrained to false."
            )
        arguments = to_factory_arguments(config, self.parameters)
        if "image_size" in self.parameters:
            arguments["image_size"] = image_size
        with (
            explain_errors(f"The network '{self.name}' cannot be created"),
            self._importer.activate_modules(),
        ):
            return self._function(num_classes=num_classes, **arguments)


_factories: dict[tuple[str, str | None], Factory] = {}  # by name and code hash
_reported_versions: set[tuple[str, str]] = set()


def load_factory(name: str, code_hash: str | None = None) -> Factory:
    """Return the factory of the network `name`, if this process may import it.

    With `code_hash`, it is that version of the code, or the current one if that is not here.
    """
    import_path = resolve_import_path(name)
    code_hash = None if code_hash is None else str(code_hash)
    if (name, code_hash) in _factories:
        return _factories[name, code_hash]
    module_name = import_path.partition(":")[0]
    source = find_source(module_name, code_hash)
    if source is None:
        raise PlantlabError(
            f"The network '{name}' cannot be imported: there is no module '{module_name}' of your "
            "own; put its file in the workspace, beside params.yaml, or install its package."
        )
    if code_hash and code_hash != source.code_hash and (name, code_hash) not in _reported_versions:
        _reported_versions.add((name, code_hash))
        logger.warning(
            "The model was trained with code %r of '%s', which is not here. It runs with the code "
            "in %s, so its predictions may differ. If you trust the original, copy "
            "model/code/network-code from its MLflow run's artifacts into .plantlab.",
            code_hash,
            name,
            source.root,
        )
    if (name, source.code_hash) not in _factories:
        _factories[name, source.code_hash] = Factory(name, import_path, source)
    return _factories[name, source.code_hash]


def _get_signature(name: str, function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
        signature.bind_partial(num_classes=2)
    except (TypeError, ValueError) as error:
        raise PlantlabError(
            f"The network '{name}' must be a function or a class with the parameter `num_classes`."
        ) from error
    try:
        return inspect.signature(function, eval_str=True)
    except Exception:  # an annotation may use a name that only a type checker imports
        return signature
