"""Replace methods of a network's layers temporarily, without touching their weights."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor, nn


class MethodPatch(NamedTuple):
    """A `replacement` for the method `method_name` of one `layer`. It takes no `self`."""

    layer: nn.Module
    method_name: str
    replacement: Callable[..., Tensor]


class MethodPatcher:
    """A reusable context that applies `patches`. Of two for one method, the later takes effect.

    Outside the context, the network is the unmodified one that is saved, copied and exported.
    """

    def __init__(self, patches: Iterable[MethodPatch] = ()) -> None:
        self.patches = {(layer, name): replacement for layer, name, replacement in patches}

    def __enter__(self) -> None:
        for (layer, method_name), replacement in self.patches.items():
            vars(layer)[method_name] = replacement

    def __exit__(self, *_exception_info: object) -> None:
        for layer, method_name in self.patches:
            del vars(layer)[method_name]
