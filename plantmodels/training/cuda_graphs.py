"""Run a training step eagerly, or capture it as CUDA graphs and replay it.

A step is thousands of small kernels, and a fast GPU finishes each before Python launches the next.
The gradient computation and the optimizer update are separate graphs, so that the ranks can
all-reduce the gradients between them.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plantmodels.common.gpu_memory import get_usable_gpu_memory

# The first eager step selects kernels and allocates the optimizer's state. The second is checked
# for host synchronization and memory use.
EAGER_STEP_COUNT = 2
MAX_MEMORY_FRACTION = 0.7  # a graph never releases its memory, and validation needs some too

Losses = dict[str, Tensor]
ForwardBackward = Callable[..., Losses]  # takes input tensors, and sets the parameters' gradients


class EagerStepRunner:
    """Runs the two halves of a step directly."""

    warmup_step_count = 1  # steps with a new `graph_key` before one takes its steady-state time

    def __init__(self, network: nn.Module, optimizer: Optimizer) -> None:
        self.network = network
        self.optimizer = optimizer

    def compute_gradients(
        self, forward_backward: ForwardBackward, graph_key: Hashable, *inputs: Tensor
    ) -> Losses:
        """Return `forward_backward(*inputs)`.

        Calls with the same `graph_key` must launch the same kernels, whatever `inputs` contain.
        """
        return forward_backward(*inputs)

    def get_gradients(self) -> list[Tensor]:
        """Return the tensors that `update_parameters` will read."""
        parameters = self.network.parameters()
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def update_parameters(self) -> None:
        """Run the optimizer's step."""
        self.optimizer.step()


class CUDAGraphStepRunner(EagerStepRunner):
    """Captures and replays the step of the latest `graph_key`.

    A step stays eager if it synchronizes with the host, or nearly fills the GPU's memory.
    """

    warmup_step_count = EAGER_STEP_COUNT + 1

    graph_key: Hashable
    step_count: int  # with this `graph_key`
    is_capturable: bool
    captured_step: "CapturedStep | None"

    def __init__(self, network: nn.Module, optimizer: Optimizer) -> None:
        super().__init__(network, optimizer)
        self._reset_capture(graph_key=None)

    def compute_gradients(
        self, forward_backward: ForwardBackward, graph_key: Hashable, *inputs: Tensor
    ) -> Losses:
        if graph_key != self.graph_key:
            self._reset_capture(graph_key)
        self.step_count += 1
        if self.step_count == EAGER_STEP_COUNT:
            return self._run_checked_step(forward_backward, inputs)
        if not self.is_capturable:
            return forward_backward(*inputs)
        if self.captured_step is None:
            self.captured_step = CapturedStep(self, forward_backward, inputs)
        return self.captured_step.replay_gradients(inputs)

    def get_gradients(self) -> list[Tensor]:
        if self.captured_step is None:
            return super().get_gradients()
        return self.captured_step.gradients

    def update_parameters(self) -> None:
        if self.captured_step is None:
            super().update_parameters()
        else:
            self.captured_step.update_graph.replay()

    def _reset_capture(self, graph_key: Hashable) -> None:
        self.graph_key = graph_key
        self.step_count = 0
        self.is_capturable = False
        self.captured_step = None

    def _run_checked_step(
        self, forward_backward: ForwardBackward, inputs: tuple[Tensor, ...]
    ) -> Losses:
        """Run `forward_backward` eagerly, and set `is_capturable` from its behavior."""
        torch.cuda.empty_cache()
        with _record_synchronizations() as synchronizations:
            losses = forward_backward(*inputs)
        reserved_bytes = torch.cuda.memory_reserved()
        memory_limit = MAX_MEMORY_FRACTION * get_usable_gpu_memory(inputs[0].device)
        self.is_capturable = reserved_bytes < memory_limit and not synchronizations
        return losses


class CapturedStep:
    """The two graphs of a step, and the static tensors that they read and write."""

    def __init__(
        self, runner: EagerStepRunner, forward_backward: ForwardBackward, inputs: tuple[Tensor, ...]
    ) -> None:
        self.static_inputs = [tensor.clone() for tensor in inputs]
        self.gradient_graph = torch.cuda.CUDAGraph()
        self.update_graph = torch.cuda.CUDAGraph()
        capture_options = _create_capture_options()
        runner.optimizer.zero_grad()
        with torch.cuda.graph(self.gradient_graph, **capture_options):
            self.static_losses = forward_backward(*self.static_inputs)
        self.gradients = runner.get_gradients()
        with (
            _mark_capturable(runner.optimizer),
            torch.cuda.graph(self.update_graph, self.gradient_graph.pool(), **capture_options),
        ):
            runner.optimizer.step()

    def replay_gradients(self, inputs: tuple[Tensor, ...]) -> Losses:
        """Compute the gradients for `inputs`, and return a copy of the losses."""
        _copy_tensors(self.static_inputs, inputs)
        self.gradient_graph.replay()
        return {name: loss.clone() for name, loss in self.static_losses.items()}


class CUDAGraphCaller:
    """Replays a function of GPU tensors that does not synchronize, or else just calls it."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._graph_key: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def call(self, function: Callable[..., Tensor], graph_key: Hashable, *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. The next call may overwrite the result.

        Calls with the same `graph_key` must launch the same kernels. The first runs eagerly.
        """
        if graph_key != self._graph_key or not self._is_enabled:
            self._graph_key = graph_key
            self._graph = None
            return function(*inputs)
        if self._graph is None:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, **_create_capture_options()):
                self._static_output = function(*self._static_inputs)
        _copy_tensors(self._static_inputs, inputs)
        self._graph.replay()
        return self._static_output


def _create_capture_options() -> dict[str, Any]:
    # Graphs of one stream share cuBLAS's workspace, so concurrent ones need separate streams.
    stream = torch.cuda.current_stream()
    return {
        "stream": torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream,
        "capture_error_mode": "thread_local",  # NCCL's thread uses the GPU during the capture
    }


def _copy_tensors(destinations: list[Tensor], sources: tuple[Tensor, ...]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


@contextmanager
def _mark_capturable(optimizer: Optimizer) -> Iterator[None]:
    """Set `capturable` temporarily. A fused optimizer supports it, but warns on eager steps."""
    for group in optimizer.param_groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["capturable"] = False


@contextmanager
def _record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that receives one warning for each host synchronization.

    Code that reads a value from the GPU branches on the host, which a graph cannot capture.
    """
    with warnings.catch_warnings(record=True, action="ignore") as synchronizations:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
