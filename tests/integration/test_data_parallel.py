"""Data-parallel training on two gloo processes, against a single process."""

import math
import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch

from plantmodels.data.image_dataset import ImageDataset
from tests.support.rank_process import WORLD_SIZE, serve_training_requests
from tests.support.training import create_trainer, create_training_data, flatten_gradients


@pytest.fixture(scope="module")
def train_on_two_ranks(tmp_path_factory):
    """A function that runs a trainer's config and data on both ranks, and returns their results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.rank_process"])
    store_path = tmp_path_factory.mktemp("process-group") / "store"
    connections = []
    processes = []
    for rank in range(WORLD_SIZE):
        connection, child_connection = context.Pipe()
        arguments = (rank, store_path, child_connection)
        process = context.Process(target=serve_training_requests, args=arguments, daemon=True)
        process.start()
        child_connection.close()
        connections.append(connection)
        processes.append(process)

    def run_training(trainer, checkpoint_paths=(None, None), max_batch_sizes=(math.inf, math.inf)):
        for rank, connection in enumerate(connections):
            request = (trainer.config, trainer.data, checkpoint_paths[rank], max_batch_sizes[rank])
            connection.send(request)
        return [connection.recv() for connection in connections]

    yield run_training
    for process in processes:
        process.kill()
        process.join()


def create_uneven_trainer(network_name):
    """Return a trainer whose batch and validation split do not divide evenly between two ranks."""
    data = create_training_data(48)
    data = replace(data, val=ImageDataset(data.val.pixels[:23], data.val.labels[:23]))
    overrides = {"precision": "float32", "batch_size": 15, "epochs": 2, "passes": 0.15}
    return create_trainer(data, network_name, **overrides)


@pytest.mark.parametrize("max_batch_size", [math.inf, 4], ids=["unlimited", "out of memory"])
def test_two_ranks_compute_the_updates_of_one_process(train_on_two_ranks, max_batch_size):
    single = create_uneven_trainer("test_convnext")  # it has no batch norm

    first, second = train_on_two_ranks(single, max_batch_sizes=(math.inf, max_batch_size))
    single.fit()

    np.testing.assert_equal(first.state_dict, second.state_dict)
    expected = flatten_gradients(single.network).numpy()
    assert np.linalg.norm(first.gradient - expected) < 1e-3 * np.linalg.norm(expected)
    for name in ("train_loss", "val_loss", "val_accuracy", "photos_seen"):
        assert first.history[-1][name] == pytest.approx(single.history[-1][name], rel=1e-4)
    assert first.validated_count + second.validated_count == 2 * len(single.data.val)
    assert first.val_predictions.tolist() == single.val_predictions.tolist()
    assert (second.micro_batch_size < 7) == (max_batch_size == 4)


def test_ranks_validate_with_the_batch_norm_statistics_that_are_saved(train_on_two_ranks):
    trainer = create_uneven_trainer("ea-hfa")

    first, second = train_on_two_ranks(trainer)

    np.testing.assert_equal(first.state_dict, second.state_dict)
    state_dict = {name: torch.tensor(array) for name, array in first.state_dict.items()}
    trainer.network.load_state_dict(state_dict)
    assert trainer.validate()["val_loss"] == pytest.approx(first.history[-1]["val_loss"], rel=1e-4)


def test_every_rank_resumes_from_the_checkpoint_of_rank_0(train_on_two_ranks, tmp_path):
    trainer = create_uneven_trainer("pltransformer")
    checkpoint_paths = (tmp_path / "rank-0", tmp_path / "rank-1")
    uninterrupted, _ = train_on_two_ranks(trainer, checkpoint_paths)
    assert [path.name for path in tmp_path.iterdir()] == ["rank-0"]

    for resumed in train_on_two_ranks(trainer, checkpoint_paths):
        assert resumed.history[0] == uninterrupted.history[0]
        np.testing.assert_equal(resumed.state_dict, uninterrupted.state_dict)
