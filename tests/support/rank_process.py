"""One rank of a data-parallel pair, which trains each run that a test sends to it."""

import os
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist

from plantmodels.training.distributed import DistributedContext, open_process_group
from plantmodels.training.trainer import Trainer
from tests.support.training import CPU, MemoryLimitSimulator, flatten_gradients

WORLD_SIZE = 2


@dataclass(frozen=True)
class RankResult:
    state_dict: dict[str, np.ndarray]
    gradient: np.ndarray
    history: list[dict[str, float]]
    val_predictions: np.ndarray
    validated_count: int
    micro_batch_size: int


def serve_training_requests(rank, store_path, connection):
    """Answer each (config, data, checkpoint_path, max_batch_size) request with a RankResult."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed = DistributedContext(rank, WORLD_SIZE)
    with open_process_group(distributed, dist.FileStore(str(store_path), WORLD_SIZE), CPU):
        while True:
            config, data, checkpoint_path, max_batch_size = connection.recv()
            trainer = Trainer(config, data, CPU, distributed=distributed)
            simulator = MemoryLimitSimulator(trainer.network, max_batch_size)
            network = trainer.fit(checkpoint_path=checkpoint_path).network
            result = RankResult(
                state_dict={name: tensor.numpy() for name, tensor in network.state_dict().items()},
                gradient=flatten_gradients(network).numpy(),
                history=trainer.history,
                val_predictions=trainer.val_predictions,
                validated_count=simulator.validated_count,
                micro_batch_size=trainer.micro_batch_size,
            )
            connection.send(result)
