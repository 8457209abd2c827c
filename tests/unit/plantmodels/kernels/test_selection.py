import copy

import pytest
import torch

from plantmodels import create_model
from plantmodels.common.hardware import supports_cpu_kernels
from plantmodels.config import TrainingConfig
from plantmodels.kernels import selection
from plantmodels.kernels.selection import select_prediction_kernels, select_training_kernels
from tests.support.training import CPU, TINY_NETWORK_SETTINGS


@pytest.fixture
def pltransformer():
    return create_model("pltransformer", 3, **TINY_NETWORK_SETTINGS["pltransformer"])


def test_float32_fallback_gives_the_float32_gradient():
    reference = torch.nn.Conv2d(8, 8, 5, stride=2, groups=8)
    patched = copy.deepcopy(reference)
    x = torch.randn(2, 8, 9, 9)
    config = TrainingConfig(image_size=32, precision="bf16")

    reference(x).sum().backward()
    with torch.autocast("cpu", torch.bfloat16), select_training_kernels(patched, config, CPU):
        patched(x).sum().backward()

    torch.testing.assert_close(patched.weight.grad, reference.weight.grad)


def test_small_batch_trains_without_kernels(pltransformer):
    config = TrainingConfig(image_size=32, batch_size=2, precision="float32")

    assert not select_training_kernels(pltransformer, config, CPU).patches


def test_triton_kernel_replaces_every_attention_block(pltransformer, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(selection, "supports_triton", lambda device: True)
    config = TrainingConfig(image_size=32, batch_size=2, precision="float32")

    patcher = select_training_kernels(pltransformer, config, CPU)

    assert len(patcher.patches) == 4
    assert all(hasattr(layer, method_name) for layer, method_name in patcher.patches)


def test_only_pltransformer_predicts_with_kernels(pltransformer):
    resnet = create_model("test_resnet", 3, pretrained=False)

    patcher = select_prediction_kernels(pltransformer.eval(), CPU, bf16=False)

    assert bool(patcher.patches) == supports_cpu_kernels(CPU, bf16=False)
    assert all(hasattr(layer, method_name) for layer, method_name in patcher.patches)
    assert not select_prediction_kernels(resnet.eval(), CPU, bf16=False).patches
