"""The GPU checks, with a mocked driver, gloo in place of NCCL, and Triton's interpreter."""

from pathlib import Path

import pytest
import torch

from plantmodels.common.errors import PlantlabError
from plantmodels.common.hardware import select_device
from tasks.diagnostics import gpu_checks, interconnect_checks, nvidia
from tasks.diagnostics.isolation import IsolatedProcess
from tasks.diagnostics.results import CheckContext, Status
from tests.support.training import requires_gpu

CONTEXT = CheckContext(workspace=None, timeout_seconds=240)


@pytest.mark.parametrize(
    ("pci_count", "release", "driver_cuda", "wheel_cuda", "expected_status", "expected_text"),
    [
        (0, None, None, "13.0", Status.SKIPPED, "No NVIDIA GPU"),
        (1, None, None, "13.0", Status.WARNING, "NVIDIA_VISIBLE_DEVICES"),
        (1, "580.65", None, "13.0", Status.FAILED, "LD_LIBRARY_PATH"),
        (1, "550.54", (12, 4), "13.0", Status.FAILED, "TORCH_BACKEND=cu126"),
        (1, "470.82", (11, 4), "12.6", Status.FAILED, "update the driver"),
        (1, "580.65", (13, 0), None, Status.FAILED, "built without CUDA"),
        (1, "580.65", (13, 0), "13.2", Status.FAILED, "cause from torch"),
    ],
)
def test_driver_fault_names_its_remedy(
    monkeypatch, pci_count, release, driver_cuda, wheel_cuda, expected_status, expected_text
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", wheel_cuda)
    monkeypatch.setattr(nvidia, "has_gpu_device_files", lambda: False)
    monkeypatch.setattr(nvidia, "count_pci_gpus", lambda: pci_count)
    monkeypatch.setattr(nvidia, "query_driver_release", lambda: release)
    monkeypatch.setattr(nvidia, "query_driver_cuda_version", lambda: driver_cuda)
    monkeypatch.setattr(gpu_checks, "diagnose_gpu", lambda: "cause from torch")

    (result,) = gpu_checks.check_driver(CONTEXT)

    assert result.status is expected_status
    assert expected_text in result.message


def test_gpu_without_kernels_in_the_wheel_fails(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, value in {
        "is_available": True,
        "init": None,
        "device_count": 1,
        "get_device_capability": (7, 0),
        "get_device_name": "V100",
        "get_arch_list": ["sm_80", "sm_90"],
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    (result,) = gpu_checks.check_architectures(CONTEXT)

    assert (result.status, result.subject) == (Status.FAILED, "GPU 0")
    assert "sm_80, sm_90" in result.message


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_bf16_must_agree_with_float32(monkeypatch, is_corrupted):
    monkeypatch.setattr(gpu_checks, "has_native_bf16", lambda _: True)
    if is_corrupted:
        monkeypatch.setattr(gpu_checks, "measure_bf16_error", lambda _: float("nan"))
    (result,) = gpu_checks.check_bf16(CONTEXT)
    assert result.status is (Status.FAILED if is_corrupted else Status.PASSED)


def test_triton_kernel_agrees_with_its_reference():
    pytest.importorskip("triton")
    assert gpu_checks.measure_triton_error(select_device()) < 1e-4


def test_missing_c_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install gcc" in gpu_checks.describe_missing_triton_tools()


@pytest.mark.parametrize(
    ("indirect_pairs", "corrupt_pairs", "expected_status", "expected_text"),
    [
        ([], [], Status.PASSED, "all 6 pairs"),
        ([(0, 2)], [], Status.WARNING, "0->2"),
        ([(0, 2)], [(1, 0)], Status.FAILED, "1->0"),
    ],
)
def test_peer_access_names_the_faulty_pairs(
    monkeypatch, indirect_pairs, corrupt_pairs, expected_status, expected_text
):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.setattr(interconnect_checks, "list_usable_gpus", lambda: [0, 1, 2])
    monkeypatch.setattr(
        torch.cuda, "can_device_access_peer", lambda *pair: pair not in indirect_pairs
    )
    monkeypatch.setattr(
        interconnect_checks, "is_copy_intact", lambda *pair: pair not in corrupt_pairs
    )

    (result,) = interconnect_checks.check_peer_access(CONTEXT)

    assert result.status is expected_status
    assert expected_text in result.message


def test_all_reduce_runs_in_two_processes():
    interconnect_checks.run_all_reduce(["cpu", "cpu"], timeout_seconds=240)


@pytest.mark.parametrize(
    ("rank_functions", "timeout_seconds", "expected_pattern"),
    [
        (["hang_rank", "hang_rank"], 0.2, "within 0.2 s on cuda:0, cuda:1; .*NCCL_P2P_DISABLE"),
        (["hang_rank", "kill_process"], 240, "failed on cuda:1 .*driver fault"),
    ],
)
def test_all_reduce_names_the_faulty_rank(
    monkeypatch, rank_functions, timeout_seconds, expected_pattern
):
    submit_call = IsolatedProcess.submit_call

    def submit_faulty_call(process, _function_name, distributed, *_arguments):
        function_name = f"tests.support.doctor_checks:{rank_functions[distributed.rank]}"
        submit_call(process, function_name, None)

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]))
    monkeypatch.setattr(IsolatedProcess, "submit_call", submit_faulty_call)
    with pytest.raises(PlantlabError, match=expected_pattern):
        interconnect_checks.run_all_reduce(["cuda:0", "cuda:1"], timeout_seconds)


@requires_gpu
@pytest.mark.parametrize(
    "check",
    [gpu_checks.check_driver, gpu_checks.check_architectures, interconnect_checks.check_nccl],
)
def test_check_passes_on_a_gpu(check):
    assert {result.status for result in check(CONTEXT)} == {Status.PASSED}
