"""Hot reloading of the served model when its alias moves to another version."""

import logging
import os
import threading
from typing import NamedTuple, Self

import torch

from plantmodels.common.memory import trim_heap
from plantmodels.inference.torch_predictor import estimate_cpu_work
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.ea_hfa.transformer_model import TransformerEAHFA
from tasks.common.formatting import format_error
from tasks.registry.model_registry import ModelRegistry

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 3.0
# Below this `estimate_cpu_work`, an operator on one image takes less time than waking a thread.
MIN_MULTITHREADED_WORK = 5e11


class LoadedModel(NamedTuple):
    """A registered version in memory."""

    version: str
    model: TrainedModel
    thread_count: int  # torch's intra-op threads, for a batch of one image
    max_thread_count: int  # for a larger batch


def select_thread_count(model: TrainedModel, max_thread_count: int) -> int:
    """Return 1 for a small network, unless OMP_NUM_THREADS is set; else `max_thread_count`."""
    is_small = estimate_cpu_work(model) < MIN_MULTITHREADED_WORK
    if isinstance(model.network, TransformerEAHFA):  # the estimate omits its transformer
        is_small = False
    return 1 if is_small and "OMP_NUM_THREADS" not in os.environ else max_thread_count


class ModelReloader:
    """Loads `alias_or_version`, and polls the registry in a thread while its context is open.

    `current` is replaced only after the new version has loaded. A request must read it once.
    """

    def __init__(self, registry: ModelRegistry, alias_or_version: str) -> None:
        self._registry = registry
        self._alias_or_version = alias_or_version
        self._max_thread_count = torch.get_num_threads()
        self._stop_event = threading.Event()
        self._last_error_type: type[Exception] | None = None
        self.current = self._load_version(registry.resolve_version(alias_or_version))

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll_registry, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        # The thread is not joined, since MLflow retries an unreachable server for minutes.
        self._stop_event.set()

    def reload_if_changed(self) -> None:
        """Load the alias's version if it has changed. On any error, keep the current model.

        Consecutive errors of one type are logged once.
        """
        try:
            version = self._registry.resolve_version(self._alias_or_version)
            if version != self.current.version:
                self.current = self._load_version(version)
                trim_heap()
                logger.info("Now serving version %s.", version)
        except Exception as error:
            if type(error) is not self._last_error_type:
                message = format_error(error)
                logger.warning("Still serving version %s: %s", self.current.version, message)
            self._last_error_type = type(error)
        else:
            self._last_error_type = None

    def _poll_registry(self) -> None:
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            self.reload_if_changed()

    def _load_version(self, version: str) -> LoadedModel:
        model = self._registry.load_model(version)
        thread_count = select_thread_count(model, self._max_thread_count)
        return LoadedModel(version, model, thread_count, self._max_thread_count)
