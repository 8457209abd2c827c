"""The constants of Python's decoding and tiling, for the scripts of a web export."""

from collections.abc import Mapping
from typing import Any

from plantmodels.data.decoding import decoder, pixels, tiles
from plantmodels.inference import tiling
from tasks.serving.page.rendering import TOP_K, describe_classes


def create_web_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the page needs besides `metadata`, the content of an export's `model.json`."""
    return {
        "description": describe_classes(
            metadata["version"], metadata["classes"], metadata["healthy_classes"]
        ),
        "guess_count": TOP_K,
        "decoding": {
            "min_side": decoder.MIN_OVERSAMPLING_FACTOR * metadata["preprocessing"]["side"],
            "max_pixels": decoder.MAX_PIXELS,
            "strip_pixels": pixels.STRIP_PIXELS,
        },
        "tiles": {
            "min_elongated_aspect_ratio": tiles.MIN_ELONGATED_ASPECT_RATIO,
            "min_large_image_size": tiles.MIN_LARGE_IMAGE_SIZE,
            "max_tiles_on_long_side": tiles.MAX_TILES_ON_LONG_SIDE,
            "max_tile_stretch": tiles.MAX_TILE_STRETCH,
        },
        "tiling": {
            "max_typical_ood_score": tiling.MAX_TYPICAL_OOD_SCORE,
            "ood_score_margin": tiling.OOD_SCORE_MARGIN,
            "min_contradiction_probability": tiling.MIN_CONTRADICTION_PROBABILITY,
            "tie_break_weight": tiling.TIE_BREAK_WEIGHT,
        },
    }
