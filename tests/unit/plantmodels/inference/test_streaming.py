"""Streaming inference keeps the input order, and reports unreadable images in their position."""

import io
from itertools import islice, repeat

import numpy as np
from PIL import Image

from plantmodels.config import DecodeSpec
from plantmodels.inference.predictions import Predictions
from plantmodels.inference.streaming import classify_images


class BrightnessBackend:
    decode_spec = DecodeSpec(8)
    chunk_size = 2

    def __init__(self):
        self.batch_sizes = []

    def predict_batch(self, pixels):
        self.batch_sizes.append(len(pixels))
        brightness = np.array([image.mean() / 255 for image in pixels])
        probabilities = np.stack([1 - brightness, brightness], axis=1)
        return Predictions(["black", "white"], probabilities, np.zeros(len(pixels)))


def encode_color(color):
    if color == "invalid":
        return b"text"
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64), color).save(buffer, "PNG")
    return buffer.getvalue()


def test_results_keep_input_order_around_unreadable_images():
    sources = ["invalid", "white", "invalid", "invalid", "black", "white"]
    backend = BrightnessBackend()

    results = list(classify_images(backend, sources, encode_color))

    assert [source for source, _ in results] == sources
    assert [result.label for _, result in results] == ["", "white", "", "", "black", "white"]
    assert {result.status for _, result in results if result.error} == {"unreadable"}
    assert backend.batch_sizes == [1, 2]


def test_sources_are_consumed_lazily():
    results = classify_images(BrightnessBackend(), repeat("white"), encode_color)
    assert [result.label for _, result in islice(results, 3)] == ["white"] * 3


def test_images_with_many_tiles_form_smaller_chunks():
    backend = BrightnessBackend()
    backend.decode_spec = DecodeSpec(8, "whole")
    backend.healthy_classes = []
    buffer = io.BytesIO()
    Image.new("L", (800, 400)).save(buffer, "PNG")

    list(classify_images(backend, [buffer.getvalue()] * 3, bytes))

    assert backend.batch_sizes == [1, 1, 1]
