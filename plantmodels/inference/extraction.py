"""Run a frozen transformer on a batch, with data parallelism across a CPU's threads.

A transformer has hundreds of short operators, and intra-op threads synchronize after each one.
Threads that each take their own images synchronize once a batch.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from plantmodels.common.hardware import create_autocast
from plantmodels.networks.frozen_transformer import FrozenTransformer

MAX_SHARD_SIZE = 4  # the activations of more images overflow a CPU's cache


def extract_features(transformer: FrozenTransformer, images: Tensor, precision: str) -> Tensor:
    """Return `transformer(images)`, computed in `precision`."""
    if torch.compiler.is_exporting():
        return transformer(images)

    def extract_shard(shard: Tensor) -> Tensor:
        with create_autocast(shard.device, precision):  # autocast is local to a thread
            return transformer(shard)

    if images.device.type != "cpu":
        return extract_shard(images)
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, len(images))
    shards_per_worker = math.ceil(len(images) / (worker_count * MAX_SHARD_SIZE))
    shards = images.tensor_split(min(len(images), worker_count * shards_per_worker))
    if worker_count == 1:
        return torch.cat([extract_shard(shard) for shard in shards])
    try:
        with ThreadPoolExecutor(
            worker_count,
            initializer=torch.set_num_threads,
            initargs=(thread_count // worker_count,),
        ) as pool:
            return torch.cat(list(pool.map(extract_shard, shards)))
    finally:
        torch.set_num_threads(thread_count)  # a worker's call also sets every later thread's count
