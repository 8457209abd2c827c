"""Inference with an exported ONNX file. It imports no torch, so it starts in under a second."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version
from plantmodels.common.parallel import map_in_threads
from plantmodels.config import DecodeSpec
from plantmodels.inference.label_rule import LabelRule
from plantmodels.inference.predictions import Predictions

FORMAT_VERSION = 2  # version 1 has no framing
INPUT_NAME = "pixels"
# `novelty` is the out-of-distribution score. Only a model with severity grades has the last.
OUTPUT_NAMES = ["probabilities", "novelty", "severity"]
METADATA_KEY = "plantlab"


class OnnxPredictor:
    """An `InferenceBackend` that runs a file from `plantlab export` on the CPU."""

    chunk_size = 64

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        # One image per core has a higher throughput than all cores on one image.
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            metadata = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        except (
            KeyError,
            onnxruntime_errors.Fail,
            onnxruntime_errors.InvalidArgument,
            onnxruntime_errors.InvalidProtobuf,
            onnxruntime_errors.NoSuchFile,
        ) as error:
            raise PlantlabError(
                f"{path} is not a file that `plantlab export` wrote; pass an export's model.onnx "
                "or model-int8.onnx to --onnx."
            ) from error
        validate_format_version(metadata["format"], FORMAT_VERSION, path)
        self.classes: list[str] = metadata["classes"]
        self.healthy_classes: list[str] = metadata.get("healthy_classes", [])
        self.label_rule = LabelRule.from_dict(metadata.get("additional_labels"))
        self.severity_grades = tuple(metadata.get("severity_grades", ()))
        self.decode_spec = DecodeSpec.from_dict(metadata["preprocessing"])
        self.is_calibrated: bool = metadata["calibrated"]

    def predict_batch(self, pixels: Sequence[np.ndarray]) -> Predictions:
        """Predict on one or more images that are decoded with `decode_spec`."""
        return Predictions.concatenate(list(map_in_threads(self._predict_image, pixels)))

    def _predict_image(self, image: np.ndarray) -> Predictions:
        probabilities, ood_scores, *severity = self._session.run(None, {INPUT_NAME: image[None]})
        return Predictions(
            self.classes,
            probabilities,
            ood_scores,
            self.label_rule,
            self.severity_grades,
            *severity,
        )
