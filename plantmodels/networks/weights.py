"""Save, load and move the tensors of any network, including tied and five-dimensional ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from plantmodels.networks.tracebacks import explain_errors

Module = TypeVar("Module", bound=nn.Module)


def save_tensors(
    tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file. That format has no shared memory, so tied tensors are copied."""
    separate_tensors = {}
    storage_addresses = set()
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separate_tensor = tensor.clone() if address in storage_addresses else tensor
        separate_tensors[name] = separate_tensor.contiguous()
        storage_addresses.add(address)
    save_file(separate_tensors, path, metadata)


def load_weights(network: nn.Module, path: Path) -> None:
    """Load the safetensors file at `path` into `network`."""
    tensors = load_file(path)
    with explain_errors(
        "The saved weights do not fit the network's code",
        "Use the version of the code that trained the model.",
    ):
        network.load_state_dict(tensors)


def move_to_device(network: Module, device: torch.device | str) -> Module:
    """Move `network` to `device`, with its four-dimensional tensors in channels-last format."""
    network.to(device)
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.ndim == 4:  # `Module.to` would fail on the weight of a 3D convolution
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return network
