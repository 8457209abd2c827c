"""ONNX export and int8 quantization. The graph maps decoded pixels to calibrated predictions."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from plantmodels.inference.onnx_predictor import (
    FORMAT_VERSION,
    INPUT_NAME,
    METADATA_KEY,
    OUTPUT_NAMES,
)
from plantmodels.inference.predictions import CONFIDENCE_THRESHOLD, OOD_THRESHOLD
from plantmodels.inference.trained_model import TrainedModel

OPSET_VERSION = 20
MIN_QUANTIZED_TENSOR_SIZE = 4096  # elements
RANGE_ESTIMATION_BATCH_SIZE = 4


def create_export_metadata(model: TrainedModel) -> dict[str, object]:
    """Return what a client needs besides the graph: classes, preprocessing and thresholds."""
    size = model.decode_spec.size
    region = "central square" if model.decode_spec.framing == "center" else "whole frame"
    return {
        "format": FORMAT_VERSION,
        "network": model.network_name,
        "classes": model.classes,
        "healthy_classes": model.healthy_classes,
        "additional_labels": model.label_rule and model.label_rule.to_dict(),
        "severity_grades": model.severity_grades,
        "preprocessing": {
            **model.decode_spec.to_dict(),
            "steps": f"Apply the EXIF orientation, convert to RGB, take the {region}, and "
            f"resize it to {size} x {size}, bilinear with antialiasing. The graph does the rest.",
        },
        "input": {INPUT_NAME: f"uint8 (batch, {size}, {size}, 3)"},
        "status": {
            "unfamiliar_above_novelty": OOD_THRESHOLD,
            "unsure_below_probability": CONFIDENCE_THRESHOLD,
        },
        "calibrated": model.calibration is not None,
    }


class _ExportModule(nn.Module):
    """`TrainedModel.compute_outputs` as a module, so that the exporter finds its parameters."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.network = model.network
        self.calibration = model.calibration
        self.severity_head = model.severity_head
        self.compute_outputs = model.compute_outputs

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.compute_outputs(pixels)


class _RangeEstimationReader(quantization.CalibrationDataReader):
    """Feeds batches of decoded images to ONNX Runtime's activation range estimation."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._batches = (
            {INPUT_NAME: np.stack(images[start : start + RANGE_ESTIMATION_BATCH_SIZE])}
            for start in range(0, len(images), RANGE_ESTIMATION_BATCH_SIZE)
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def export_float32(model: TrainedModel, output_path: Path, dynamic_batch: bool = True) -> None:
    """Write `model` as a float32 ONNX graph with embedded metadata.

    Without `dynamic_batch`, the graph takes one image, as `OnnxPredictor` passes it. Tracing then
    needs no symbolic shapes, and is faster.
    """
    size = model.decode_spec.size
    example_pixels = torch.zeros(2 if dynamic_batch else 1, size, size, 3, dtype=torch.uint8)
    with _suppress_warnings():
        program = torch.onnx.export(
            _ExportModule(model).eval(),
            (example_pixels,),
            input_names=[INPUT_NAME],
            output_names=OUTPUT_NAMES[: 3 if model.severity_head else 2],
            dynamic_shapes=({0: "batch"},) if dynamic_batch else None,
            opset_version=OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    for node in onnx_model.graph.node:
        node.ClearField("metadata_props")  # stack traces, which contain local paths
    metadata = json.dumps(create_export_metadata(model))
    onnx.helper.set_model_props(onnx_model, {METADATA_KEY: metadata})
    onnx.save(onnx_model, output_path)


def quantize_weights_and_activations(
    input_path: Path, output_path: Path, sample_images: Sequence[np.ndarray]
) -> None:
    """Quantize the model at `input_path` statically, with activation ranges from `sample_images`.

    On x86 without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits. Weights are
    limited to [-64, 64], so that no sum exceeds 2 * 255 * 64 = 32640 and none can saturate.
    """
    graph = onnx.load(input_path).graph
    node_names = [node.name for node in _find_quantizable_nodes(graph)]
    with _suppress_warnings():
        quantization.quantize_static(
            input_path,
            output_path,
            _RangeEstimationReader(sample_images),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_quantize=node_names,
        )


def quantize_weights(input_path: Path, output_path: Path) -> None:
    """Store the weights of the model at `input_path` as int8, and keep its arithmetic in float32.

    This is the fallback for networks that lose accuracy with int8 activations. The file is as small
    as a fully quantized one.
    """
    onnx_model = onnx.load(input_path)
    graph = onnx_model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    output_channel_axes = {
        node.input[1]: 1 if node.op_type == "MatMul" else 0
        for node in _find_quantizable_nodes(graph)
    }
    for name, channel_axis in output_channel_axes.items():
        weights = onnx.numpy_helper.to_array(initializers[name])
        if weights.size < MIN_QUANTIZED_TENSOR_SIZE:
            continue
        graph.initializer.remove(initializers[name])
        _add_quantized_initializer(graph, name, weights, channel_axis)
    onnx.save(onnx_model, output_path)


def _find_quantizable_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the convolutions and matrix products with weights, except those of `Calibration`.

    Constant folding renames its weights, so they are identified by rank: no other product has a
    weight of rank 3.
    """
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if (node.op_type == "Conv" and node.input[1] in ranks)
        or (node.op_type in ("MatMul", "Gemm") and ranks.get(node.input[1]) == 2)
    ]


def _add_quantized_initializer(
    graph: onnx.GraphProto, name: str, weights: np.ndarray, channel_axis: int
) -> None:
    """Add `weights` as int8 with per-channel scales, and the nodes that dequantize it to `name`."""
    reduced_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    scales = np.abs(weights).max(axis=reduced_axes, keepdims=True).clip(1e-12) / 127
    int8_weights = (weights / scales).round().astype(np.int8)
    int8_name = f"{name}.int8"
    scale_name = f"{name}.scale"
    float_name = f"{name}.float"
    graph.initializer.append(onnx.numpy_helper.from_array(int8_weights, int8_name))
    graph.initializer.append(onnx.numpy_helper.from_array(scales, scale_name))
    # Unlike DequantizeLinear, Cast and Mul are constant-folded when the model is loaded.
    cast_node = onnx.helper.make_node("Cast", [int8_name], [float_name], to=onnx.TensorProto.FLOAT)
    multiply_node = onnx.helper.make_node("Mul", [float_name, scale_name], [name])
    graph.node.insert(0, cast_node)
    graph.node.insert(1, multiply_node)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter and the quantizer, whose warnings are meant for their developers."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
