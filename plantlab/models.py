"""Load a registered or exported model, and predict with it."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from plantlab.image_inputs import list_box_inputs, list_image_inputs
from plantlab.workspaces import Location, WorkspaceLike, open_workspace
from plantmodels.common.errors import PlantlabError

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

    from plantmodels.inference.backend import InferenceBackend
    from plantmodels.inference.trained_model import TrainedModel

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "champion"
UNCALIBRATED_WARNING = "%s is not calibrated, and cannot tell an unfamiliar photo."

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | Image | np.ndarray"


@dataclass(frozen=True)
class Prediction:
    """The result for one image. `pandas.DataFrame` takes a list of these."""

    path: str  # empty for an image that was given in memory
    label: str  # the most probable class; empty if the image is unreadable
    confidence: float
    status: str  # ok, unsure, unfamiliar or unreadable
    error: str = ""  # why it is unreadable
    additional_labels: tuple[str, ...] = ()  # from a multi-label model, the most probable first
    severity: str = ""  # from a model that was trained with a `severity` column
    box: tuple[int, int, int, int] | None = None  # left, top, right, bottom; with `boxes`
    box_label: str = ""  # the label that the annotations give `box`
    probabilities: dict[str, float] | None = None  # by class, if requested
    embedding: "np.ndarray | None" = field(default=None, compare=False, repr=False)


class Model:
    """A model that `load_model` returns.

    Attributes:
        backend: What runs it, through PyTorch or ONNX Runtime.
        trained_model: Its PyTorch network, with the calibration; None under ONNX Runtime.
    """

    def __init__(
        self, backend: "InferenceBackend", trained_model: "TrainedModel | None" = None
    ) -> None:
        self.backend = backend
        self.trained_model = trained_model

    def __repr__(self) -> str:
        return f"Model(classes={self.classes})"

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `Prediction.probabilities`."""
        return list(self.backend.classes)

    def predict(
        self,
        images: "ImageInput | Iterable[ImageInput]",
        *,
        boxes: Location | None = None,
        probabilities: bool = False,
        embeddings: bool = False,
    ) -> list[Prediction]:
        """Return one result for each image, in order. One that cannot be read does not raise.

        Args:
            images: One or several of: the path of a file or a directory, a file's bytes, a Pillow
                image, or an RGB array (height, width, 3) of 0 to 255, or of floats from 0 to 1.
            boxes: A file or a directory of box annotations for `images`, which must then be paths.
                Each box gets a result.
            probabilities: Fill in `Prediction.probabilities`.
            embeddings: Fill in `Prediction.embedding`.
        """
        return list(
            self.stream(images, boxes=boxes, probabilities=probabilities, embeddings=embeddings)
        )

    def stream(
        self,
        images: "ImageInput | Iterable[ImageInput]",
        *,
        boxes: Location | None = None,
        probabilities: bool = False,
        embeddings: bool = False,
    ) -> Iterator[Prediction]:
        """Yield the results of `predict` as they come, in bounded memory."""
        from plantmodels.inference.streaming import classify_images

        backend = self._embedding_backend if embeddings else self.backend
        inputs = list_box_inputs(images, Path(boxes)) if boxes else list_image_inputs(images)
        results = classify_images(backend, inputs, lambda item: item.read_bytes(), probabilities)
        return (
            Prediction(
                path=item.path,
                box=item.box,
                box_label=item.box_label,
                label=result.label,
                confidence=result.confidence,
                status=result.status,
                error=result.error,
                additional_labels=result.additional_labels or (),
                severity=result.severity,
                probabilities=result.probabilities,
                embedding=result.embedding,
            )
            for item, result in results
        )

    @cached_property
    def _embedding_backend(self) -> "InferenceBackend":
        if self.trained_model is None:
            raise PlantlabError(
                "An ONNX file gives no embeddings; load the registered model through PyTorch."
            )
        from plantmodels.inference.torch_predictor import TorchPredictor

        return TorchPredictor(replace(self.trained_model, returns_embeddings=True))


def load_model(
    workspace: WorkspaceLike = None, model: str | int = DEFAULT_MODEL, *, prefer_onnx: bool = False
) -> Model:
    """Load a registered version, on a GPU if there is one.

    Args:
        workspace: A workspace, or in place of one an `.onnx` file from `plantlab export`.
        model: An alias or a version number.
        prefer_onnx: Use the version's stored ONNX file, if it has one. That starts sooner, runs
            on the CPU, and gives no embeddings.
    """
    if isinstance(workspace, str | os.PathLike) and Path(workspace).suffix == ".onnx":
        return load_onnx_model(Path(workspace).expanduser())
    from tasks.registry.loading import load_registered_model, load_stored_onnx

    workspace = open_workspace(workspace)
    if prefer_onnx and (backend := load_stored_onnx(workspace, str(model))):
        return Model(backend)
    version, trained_model = load_registered_model(workspace, str(model))

    from plantmodels.inference.torch_predictor import TorchPredictor

    if not trained_model.calibration:
        logger.warning(UNCALIBRATED_WARNING, f"Version {version}")
    return Model(TorchPredictor(trained_model), trained_model)


def load_onnx_model(path: Path) -> Model:
    """Load a file from `plantlab export`. It needs no workspace, and does not import torch."""
    from plantmodels.inference.onnx_predictor import OnnxPredictor

    backend = OnnxPredictor(path)
    if not backend.is_calibrated:
        logger.warning(UNCALIBRATED_WARNING, path)
    return Model(backend)
