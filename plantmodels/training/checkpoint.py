"""Save and restore a run between epochs, as one safetensors file. Nothing is pickled.

Tensors are stored as `network/<state-dict key>` and `<parameter index>/<optimizer state key>`.
The metadata holds `format`, and `run` and `history` as JSON.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.optim import Optimizer

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_format_version, write_atomically
from plantmodels.networks.base import Network
from plantmodels.networks.weights import save_tensors

FORMAT_VERSION = 1
NETWORK_PREFIX = "network"

History = list[dict[str, float]]  # the metrics of each completed epoch


def save_checkpoint(
    path: Path,
    network: Network,
    optimizer: Optimizer,
    run_identity: dict[str, Any],
    history: History,
) -> None:
    """Write a checkpoint to `path` atomically. Only a run with this `run_identity` can load it."""
    network_state = network.get_trained_state()
    tensors = {f"{NETWORK_PREFIX}/{name}": tensor for name, tensor in network_state.items()}
    for parameter_index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{parameter_index}/{name}": tensor for name, tensor in state.items()}
    metadata = {
        "format": str(FORMAT_VERSION),
        "run": json.dumps(run_identity),
        "history": json.dumps(history),
    }
    with write_atomically(path) as temporary_path:
        save_tensors(tensors, temporary_path, metadata)


def load_checkpoint(
    path: Path, network: Network, optimizer: Optimizer, run_identity: dict[str, Any]
) -> History:
    """Restore `network` and `optimizer` from `path`, and return the history so far.

    Raises:
        PlantlabError: The checkpoint has a newer format, or another `run_identity`.
    """
    states: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        validate_format_version(int(metadata["format"]), FORMAT_VERSION, path)
        _validate_run_identity(path, json.loads(metadata["run"]), run_identity)
        for key in file.keys():  # noqa: SIM118 (not a dict)
            prefix, name = key.split("/", 1)
            states[prefix][name] = file.get_tensor(key)
    network.load_state_dict(network.state_dict() | states.pop(NETWORK_PREFIX))
    _load_optimizer_state(optimizer, {int(prefix): state for prefix, state in states.items()})
    return json.loads(metadata["history"])


def _validate_run_identity(path: Path, saved: dict[str, Any], run_identity: dict[str, Any]) -> None:
    current = json.loads(json.dumps(run_identity))  # tuples become lists, as in `saved`
    differences = [
        f"{key}={saved.get(key)!r} instead of {current.get(key)!r}"
        for key in saved | current
        if saved.get(key) != current.get(key)
    ]
    if differences:
        raise PlantlabError(
            f"{path} belongs to a run with other settings or data ({', '.join(differences)}); "
            "remove it to train from the start."
        )


def _load_optimizer_state(optimizer: Optimizer, states: dict[int, dict[str, Tensor]]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter_index, state in states.items():
        parameter = parameters[parameter_index]
        for name, tensor in state.items():
            # A fused optimizer iterates over raw memory, so a moment needs its parameter's strides.
            if tensor.ndim > 0:
                state[name] = parameter.detach().clone().copy_(tensor)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
