"""Make a Ray node's declared GPU run on the CPU, so that placement is tested without a GPU.

Importing this module installs the patch; see `sitecustomize.py`.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

PATCHED_MODULE_NAME = "plantmodels.common.gpus"


def get_cpu_device(*args, **kwargs):
    import torch

    return torch.device("cpu")


class PatchingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module.acquire_gpu = get_cpu_device


class PatchingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != PATCHED_MODULE_NAME:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, PatchingFinder)
