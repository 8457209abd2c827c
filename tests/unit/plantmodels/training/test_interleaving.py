"""Runs that share a process against the same runs alone, on a GPU if there is one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from plantmodels.common.hardware import select_device
from plantmodels.training.interleaving import InterleavedRun, InterleavingCallback
from plantmodels.training.trainer import TrainingCallback
from tests.support.training import create_trainer, flatten_weights

DEVICE = select_device()
# All have dropout, which draws from the process's default generator.
RUN_OVERRIDES = [
    {"seed": 1, "optimizer": "muon", "gpu_fast_paths": True},
    {"seed": 2, "dilations": (2,), "head_dropout": 0.5},
    {"seed": 3, "head_dropout": 0.3, "epochs": 1},
]


class StepRecorder(TrainingCallback):
    def __init__(self, barrier):
        self.barrier = barrier
        self.thread_ids = []

    def on_step(self, progress):
        is_first_step = threading.get_ident() not in self.thread_ids
        self.thread_ids.append(threading.get_ident())
        if is_first_step:
            self.barrier.wait(60)


def train_interleaved(overrides, callback):
    with InterleavedRun(DEVICE) as run:
        model = create_trainer(device=DEVICE, **overrides).fit(InterleavingCallback(run, callback))
        return flatten_weights(model.network).cpu()


def test_interleaved_runs_have_the_weights_that_they_have_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recorder = StepRecorder(threading.Barrier(len(RUN_OVERRIDES)))

    with ThreadPoolExecutor(
        len(RUN_OVERRIDES), initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
    ) as pool:
        all_weights = list(pool.map(train_interleaved, RUN_OVERRIDES, [recorder] * 3))

    assert len(set(recorder.thread_ids[3:9])) > 1
    for overrides, weights in zip(RUN_OVERRIDES, all_weights, strict=True):
        model = create_trainer(device=DEVICE, **overrides).fit()
        assert weights.equal(flatten_weights(model.network).cpu())


def test_run_that_is_stopped_releases_the_process():
    class Interrupt(TrainingCallback):
        def on_step(self, progress):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train_interleaved({}, Interrupt())

    with ThreadPoolExecutor(1) as pool:
        weights = pool.submit(train_interleaved, {"epochs": 1}, TrainingCallback()).result(60)
    assert weights.isfinite().all()
