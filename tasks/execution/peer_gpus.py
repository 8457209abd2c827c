"""Let the ranks of a data-parallel run see each other's GPUs.

Ray restricts CUDA_VISIBLE_DEVICES to a worker's own GPU, and NCCL then cannot ask CUDA whether
that GPU has peer access to another. Ray Train gives a node's ranks one common list, of their GPUs.
Here the list is all of the node's GPUs, as under torchrun: rank 0 initializes CUDA, which reads
the list only once, before the other ranks exist.
"""

import os

import ray
import torch
from ray._private.worker import global_worker


def expose_peer_gpus() -> int:
    """Return the index of this worker's GPU, after making its peers visible if it is a rank.

    The first call must precede the initialization of CUDA.
    """
    if torch.version.hip:  # Ray assigns AMD GPUs through HIP_VISIBLE_DEVICES
        return 0
    placement_group = ray.util.get_current_placement_group()
    if placement_group is None or placement_group.bundle_count == 1:
        return 0
    (gpu_id,) = map(str, ray.get_gpu_ids())
    # The CUDA_VISIBLE_DEVICES with which the node was started. Ray has no public accessor.
    node_gpu_ids = global_worker.original_visible_accelerator_ids.get("GPU")
    if node_gpu_ids is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        return int(gpu_id)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(node_gpu_ids)
    return node_gpu_ids.index(gpu_id)
