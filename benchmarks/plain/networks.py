"""The networks as their papers define them, with none of plantlab's optimizations."""

from typing import Any
from unittest.mock import patch

from plantmodels import create_model
from plantmodels.networks.base import Network
from plantmodels.networks.pltransformer import mdca
from plantmodels.networks.pltransformer.unfold_attention import compute_unfold_attention


def create_plain_network(
    name: str, hyperparameters: dict[str, Any], class_count: int, image_size: int
) -> Network:
    """Create the network `name`, and switch PLTransformer to `unfold` attention.

    The switch is permanent, so the calling process must run only baselines.
    """
    # Unlike an assignment, this raises if the function is renamed.
    patch.object(mdca, "compute_dilated_attention", compute_unfold_attention).start()
    return create_model(name, class_count, image_size=image_size, **hyperparameters)
