"""plantlab's Python API. `plantlab.cli`, the `plantlab` command, calls the same functions.

Each name is imported on its first use, so importing this package loads no large library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from plantlab.collisions import validate_package_names

if TYPE_CHECKING:
    from plantlab.datasets import add_data
    from plantlab.evaluation import evaluate_model
    from plantlab.models import Model, Prediction, load_model
    from plantlab.training import TrainingResult, run_sweep, train_model
    from plantlab.workspaces import open_workspace
    from plantmodels.common.errors import PlantlabError
    from tasks.common.workspace import Workspace

__version__ = "0.11.0"
__all__ = [
    "Model",
    "PlantlabError",
    "Prediction",
    "TrainingResult",
    "Workspace",
    "add_data",
    "evaluate_model",
    "load_model",
    "open_workspace",
    "run_sweep",
    "train_model",
]

_NAMES_BY_MODULE = {
    "plantlab.datasets": ["add_data"],
    "plantlab.evaluation": ["evaluate_model"],
    "plantlab.models": ["Model", "Prediction", "load_model"],
    "plantlab.training": ["TrainingResult", "run_sweep", "train_model"],
    "plantlab.workspaces": ["open_workspace"],
    "plantmodels.common.errors": ["PlantlabError"],
    "tasks.common.workspace": ["Workspace"],
}

validate_package_names()


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
