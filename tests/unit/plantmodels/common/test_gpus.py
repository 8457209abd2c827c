"""Which GPUs count as usable, and how a worker fails on one that is not."""

from unittest.mock import Mock, call

import pytest
import torch

from plantmodels.common import gpus
from plantmodels.common.errors import InfrastructureError
from plantmodels.common.gpus import (
    acquire_gpu,
    diagnose_gpu,
    is_capability_supported,
    list_usable_gpus,
)
from plantmodels.common.hardware import select_device
from tests.support.training import requires_gpu

WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((6, 1), WHEEL_ARCHITECTURES, False),
        ((7, 0), WHEEL_ARCHITECTURES, False),  # V100: the same major version as sm_75, but older
        ((7, 5), WHEEL_ARCHITECTURES, True),
        ((8, 9), WHEEL_ARCHITECTURES, True),  # RTX 4090 runs sm_86
        ((10, 3), WHEEL_ARCHITECTURES, True),
        ((13, 0), WHEEL_ARCHITECTURES, False),
        ((13, 0), [*WHEEL_ARCHITECTURES, "compute_120"], True),
        ((7, 0), [*WHEEL_ARCHITECTURES, "compute_120"], False),
        ((9, 0), ["sm_90a"], True),
        ((10, 3), ["sm_100a", "compute_90a"], False),
        ((10, 3), ["compute_100f"], True),
        ((12, 0), ["compute_100f"], False),
    ],
)
def test_capability_follows_cuda_compatibility_rules(capability, architectures, expected):
    assert is_capability_supported(capability, architectures) is expected


def test_old_gpu_is_excluded_and_named(monkeypatch):
    for name, function in {
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_arch_list": lambda: WHEEL_ARCHITECTURES,
        "get_device_capability": [(7, 0), (8, 9)].__getitem__,
        "get_device_name": ["Tesla V100", "RTX 4090"].__getitem__,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)

    assert list_usable_gpus() == [1]
    assert select_device().type == "cpu"
    with pytest.raises(
        InfrastructureError, match=r"node-a.*Tesla V100 has compute capability 7\.0.*sm_75"
    ):
        acquire_gpu("node-a")


def test_gpu_becomes_current_before_its_first_kernel(monkeypatch):
    calls = Mock()
    monkeypatch.setattr(gpus, "diagnose_gpu", lambda index: None)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    monkeypatch.setattr(torch, "ones", calls.ones)

    acquire_gpu("node-a", index=3)

    assert calls.mock_calls[:2] == [call.set_device(3), call.ones(1, device="cuda")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_is_an_error():
    assert list_usable_gpus() == []
    with pytest.raises(
        InfrastructureError, match=r"node-a is unusable: torch .* CUDA.*gpus_per_trial=0"
    ):
        acquire_gpu("node-a")


@requires_gpu
def test_real_cuda_device_is_acquired():
    assert diagnose_gpu() is None
    assert 0 in list_usable_gpus()
    assert acquire_gpu("node-a") == select_device() == torch.device("cuda")


@requires_gpu
def test_real_cuda_device_is_rejected_by_a_build_without_its_kernels(monkeypatch):
    torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_990", "compute_990"])
    assert select_device().type == "cpu"
    with pytest.raises(InfrastructureError, match=torch.cuda.get_device_name()):
        acquire_gpu("node-a")
