"""The machine-learning library of plantlab: data, networks, training, evaluation and inference."""

from plantmodels.common.threads import limit_spin_waiting
from plantmodels.networks.custom.names import allow_network
from plantmodels.networks.registry import create_model

# Every entry point imports this package before NumPy, torch, OpenCV or faiss.
limit_spin_waiting()

__all__ = ["allow_network", "create_model"]
