"""Compile a network's repeated blocks with `torch.compile`, which fuses norms and activations.

Blocks of one shape share a compilation, and none depends on a searched hyperparameter, such as K or
the dilations. Inductor's cache on disk therefore serves all the trials of a machine.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from plantmodels.kernels.patching import MethodPatch
from plantmodels.networks.ea_hfa.cnn_model import EAHFA
from plantmodels.networks.frozen_transformer import FrozenTransformer

MAX_COMPILATION_COUNT = 256  # block shapes times image sizes; beyond it, a block runs eagerly


def create_compiled_patches(network: nn.Module) -> list[MethodPatch]:
    """Return patches that run each block of `network` compiled. The first call compiles it."""
    allow_compilations = torch._dynamo.config.patch(recompile_limit=MAX_COMPILATION_COUNT)
    call_compiled = allow_compilations(torch.compile(_call_method, dynamic=False))
    return [
        MethodPatch(module, name, partial(call_compiled, getattr(type(module), name), module))
        for module, name in _find_blocks(network)
    ]


def _call_method(method: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return method(module, *args, **kwargs)


def _find_blocks(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield each block of `module`, with the name of the method to compile.

    A block is a module of several layers, with no stage in it. A stage is a sequence of blocks.
    """
    if isinstance(module, EAHFA):
        yield from _find_blocks(module.backbone)
        yield module, "forward_neck"
    elif _has_layers(module) and not isinstance(module, FrozenTransformer):
        if isinstance(module, nn.ModuleList) or any(map(_is_stage, module.modules())):
            for child in module.children():
                yield from _find_blocks(child)
        else:
            yield module, "forward"


def _is_stage(module: nn.Module) -> bool:
    is_sequence = isinstance(module, nn.Sequential | nn.ModuleList)
    return is_sequence and all(map(_has_layers, module.children()))


def _has_layers(module: nn.Module) -> bool:
    return next(module.children(), None) is not None
