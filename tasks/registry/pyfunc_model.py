"""The entry script of a registered model. MLflow stores and runs it, so nothing is pickled."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from plantmodels.inference.streaming import classify_images
from plantmodels.inference.trained_model import TrainedModel


class LeafClassifier(PythonModel):
    """Classifies the encoded image files in the column `image`."""

    def load_context(self, context: Any) -> None:
        """Load the weights on the CPU."""
        self.model = TrainedModel.load(Path(context.artifacts["model"]))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return the columns `label`, `confidence`, `status` and `error`, one row per image.

        The model may add `additional_labels` and `severity`. The `params` `probabilities` and
        `embeddings` add a column each. An unreadable image has None in all of these.
        """
        params = params or {}
        model = replace(self.model, returns_embeddings=params.get("embeddings", False))
        include_probabilities = params.get("probabilities", False)
        is_present = {
            "additional_labels": model.label_rule,
            "severity": model.severity_grades,
            "probabilities": include_probabilities,
            "embedding": model.returns_embeddings,
        }
        optional_names = [name for name, value in is_present.items() if value]
        results = classify_images(model, model_input["image"], bytes, include_probabilities)
        rows = [result.to_dict() for _, result in results]
        return pd.DataFrame(
            [row | {name: row.get(name) for name in optional_names} for row in rows]
        )


set_model(LeafClassifier())
