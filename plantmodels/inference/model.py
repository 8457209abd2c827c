"""An import path that is stored in model versions registered by plantlab 0.4.0 and earlier.

Their entry script imports `Model` from here and `predict` from `plantmodels.inference.predict`.
They bundle their code as `plantmodels`, so a process that has already imported this package gets
these modules instead of the bundled ones. Later versions bundle it under a unique name.
"""

import sys
from pathlib import Path

from plantmodels.inference.trained_model import TrainedModel


class Model:
    """The loader that those entry scripts call."""

    @staticmethod
    def load(model_directory: Path) -> TrainedModel:
        """Load `<pyfunc model>/artifacts/model` with the installed code."""
        # MLflow has prepended the unused bundle to `sys.path`. Processes that multiprocessing
        # spawns inherit that list, and would import the bundle as `plantmodels`.
        code_directory = model_directory.parent.parent / "code"
        sys.path[:] = [entry for entry in sys.path if Path(entry) != code_directory]
        return TrainedModel.load(model_directory)
