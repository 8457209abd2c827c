"""Captured steps against eager steps, on a real GPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

from plantmodels.training.cuda_graphs import EagerStepRunner
from plantmodels.training.distributed import DistributedContext, open_process_group
from tests.support.training import InterruptAfterEpoch, create_trainer, requires_gpu

pytestmark = requires_gpu

GPU = torch.device("cuda")


def run_steps(trainer, step_count):
    """Run `step_count` steps over the whole schedule, and return their losses."""
    torch.manual_seed(0)  # for dropout
    return [
        trainer.train_step(np.arange(16) + step, step / step_count)["loss"].item()
        for step in range(step_count)
    ]


def flatten_parameters(trainer):
    parameters = trainer.network.parameters()
    return parameters_to_vector(parameter.detach().contiguous() for parameter in parameters)


@pytest.mark.parametrize(("micro_batch", "gpu_fast_paths"), [(16, False), (6, False), (16, True)])
@pytest.mark.parametrize(
    "overrides",
    [
        # Without point selection, whose ties would make two runs diverge.
        {"network": "ea-hfa", "backbone": "resnet10t", "selection": "none", "t_shape": "cosine"},
        {
            "network": "ea-hfa",
            "backbone": "resnet10t",
            "transformer": "test_vit",
            "selection": "none",
        },
        {"network": "pltransformer", "optimizer": "muon"},
        {"network": "resnet10t", "optimizer": "adam"},
    ],
    ids=lambda overrides: overrides.get("transformer", overrides["network"]),
)
def test_captured_steps_follow_the_batch_learning_rate_and_temperature(
    monkeypatch, overrides, micro_batch, gpu_fast_paths
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shared = {"precision": "float32", "image_size": 96, "start_size": 0.7, "lr": 1e-4}
    eager = create_trainer(device=GPU, micro_batch=micro_batch, **shared, **overrides)
    eager.step_runner = EagerStepRunner(eager.network, eager.optimizer)
    shared["gpu_fast_paths"] = gpu_fast_paths
    captured = create_trainer(device=GPU, micro_batch=micro_batch, **shared, **overrides)
    initial_parameters = flatten_parameters(eager)

    expected_losses = run_steps(eager, 25)  # the image size changes at the 21st step
    actual_losses = run_steps(captured, 25)

    assert captured.step_runner.captured_step is not None
    assert actual_losses == pytest.approx(expected_losses, rel=0.01)
    expected_update = flatten_parameters(eager) - initial_parameters
    actual_update = flatten_parameters(captured) - initial_parameters
    assert (actual_update - expected_update).norm() < 0.1 * expected_update.norm()


def test_step_that_synchronizes_with_the_host_stays_eager():
    trainer = create_trainer(network="resnet10t", device=GPU)
    max_logits = []
    trainer.network.register_forward_hook(
        lambda _network, _inputs, logits: max_logits.append(logits.max().item())
    )

    run_steps(trainer, 4)

    assert len(max_logits) == 4
    assert trainer.step_runner.captured_step is None


def test_captured_run_resumes(tmp_path):
    overrides = {"device": GPU, "optimizer": "muon", "passes": 1, "precision": "float32"}
    uninterrupted = create_trainer(**overrides)
    resumed = create_trainer(**overrides)
    with pytest.raises(InterruptedError):
        create_trainer(**overrides).fit(InterruptAfterEpoch(), tmp_path / "checkpoint")

    uninterrupted.fit()
    resumed.fit(checkpoint_path=tmp_path / "checkpoint")

    assert resumed.step_runner.captured_step is not None
    expected = [metrics["train_loss"] for metrics in uninterrupted.history]
    actual = [metrics["train_loss"] for metrics in resumed.history]
    assert actual == pytest.approx(expected, rel=0.02)


def test_captured_update_reads_the_all_reduced_gradients(monkeypatch):
    """One GPU hosts only one rank. The all-reduce negates its gradients, so the loss must rise."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")

    class NegatingContext(DistributedContext):
        def all_reduce_sum(self, tensors):
            DistributedContext(world_size=2).all_reduce_sum([tensor.neg_() for tensor in tensors])

    with open_process_group(DistributedContext(), dist.HashStore(), GPU):
        trainer = create_trainer(device=GPU, optimizer="muon")
        trainer.distributed = NegatingContext()
        losses = run_steps(trainer, 20)

    assert trainer.step_runner.captured_step is not None
    assert losses[-1] > 1.5 * losses[3]
