import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from plantmodels.common import hardware
from plantmodels.inference import torch_predictor
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.linear_probe import LinearProbe
from plantmodels.networks.tuned_blocks import BLOCK_LR_SCALE
from plantmodels.training.ensemble import (
    PROBE_L2_PENALTY,
    LabeledEmbeddings,
    fit_linear_probe,
    fit_member_weights,
    select_linear_probe,
)
from plantmodels.training.trainer import Trainer
from tests.support.training import (
    CLASSES,
    CPU,
    InterruptAfterEpoch,
    create_run_config,
    create_trainer,
    create_training_data,
    flatten_weights,
)

IMAGE_SIZE = 64
SETTINGS = {
    "transformer": "test_vit",
    "image_size": IMAGE_SIZE,
    "backbone_size": 48,
    "epochs": 2,
    "tuned_blocks": 1,
}


@pytest.fixture(scope="module")
def cached_data(tmp_path_factory):
    feature_directory = tmp_path_factory.mktemp("features")
    return replace(create_training_data(IMAGE_SIZE), feature_directory=feature_directory)


@pytest.fixture(scope="module")
def fitted_trainer(cached_data):
    trainer = create_trainer(cached_data, "ea-hfa", **SETTINGS)
    trainer.fit()
    return trainer


def test_probe_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 300)
    embeddings = (rng.normal(size=(300, 8)) + np.eye(8)[labels]) * rng.uniform(0.1, 50, 8) + 20
    probe = LinearProbe(8, 3)
    fit_linear_probe(probe, torch.tensor(embeddings).float(), torch.tensor(labels), torch.ones(8))

    inputs = scale(embeddings) / np.sqrt(8)
    reference = LogisticRegression(C=0.5 / PROBE_L2_PENALTY, tol=1e-8).fit(inputs, labels)
    actual = probe(torch.tensor(embeddings).float()).softmax(dim=1).detach()
    np.testing.assert_allclose(actual, reference.predict_proba(inputs), atol=5e-3)


@pytest.mark.parametrize("informative_depth", [0, 3])
def test_probe_follows_the_informative_depth(informative_depth):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (300,), generator=generator)
    embeddings = torch.randn(300, 4, 50, generator=generator)
    embeddings[:, informative_depth] += 0.4 * labels[:, None]
    train, val = map(
        LabeledEmbeddings, embeddings.flatten(1).split([60, 240]), labels.split([60, 240])
    )
    probe = LinearProbe(200, 2)

    select_linear_probe(probe, train, val)

    depth_norms = probe.linear.weight.view(2, 4, 50).norm(dim=(0, 2))
    assert (depth_norms[0] < 0.1 * depth_norms[3]) == (informative_depth == 3)


@pytest.mark.parametrize("accurate_index", range(3))
def test_member_weights_favor_the_accurate_member(accurate_index):
    generator = torch.Generator().manual_seed(accurate_index)
    labels = torch.randint(5, (200,), generator=generator)
    member_logits = 2 * torch.randn(200, 3, 5, generator=generator)
    member_logits[torch.arange(200), accurate_index, labels] += 4

    weights = fit_member_weights(member_logits, labels).tolist()

    assert weights.pop(accurate_index) > 4 * max(weights)


def test_ensemble_learns_and_reports_each_member(fitted_trainer):
    metrics = fitted_trainer.history[-1]
    weights = [metrics[f"val_{name}_weight"] for name in ("head", "probe", "cnn", "blocks")]
    assert weights == fitted_trainer.network.member_weights.tolist()
    assert metrics["val_accuracy"] > 1.5 / len(CLASSES)


def test_training_leaves_the_transformer_unchanged(fitted_trainer, cached_data):
    untrained = create_trainer(cached_data, "ea-hfa", **SETTINGS).network
    trained = fitted_trainer.network
    assert flatten_weights(trained.transformer).equal(flatten_weights(untrained.transformer))
    assert not flatten_weights(trained.cnn).equal(flatten_weights(untrained.cnn))
    assert not flatten_weights(trained.laterals).equal(flatten_weights(untrained.laterals))


def test_tuned_blocks_train_at_a_low_rate(fitted_trainer):
    network = fitted_trainer.network
    tuned_weights = flatten_weights(network.tuned_blocks.blocks)
    change = (tuned_weights - flatten_weights(network.transformer.model.blocks[-1:])).abs().max()
    config = fitted_trainer.training_config
    step_count = config.epochs * config.count_steps_per_epoch(len(fitted_trainer.data.train))
    assert 0 < change < BLOCK_LR_SCALE * config.lr * step_count


def test_runs_with_other_block_counts_share_no_features(fitted_trainer, cached_data):
    pixels = torch.from_numpy(np.stack(cached_data.val.pixels[:2]))
    for block_count in (0, 2):
        settings = SETTINGS | {"tuned_blocks": block_count, "precision": "float32"}
        model = create_trainer(cached_data, "ea-hfa", **settings).model
        expected = replace(model, feature_cache=None).load_frozen_features(pixels)
        actual = model.load_frozen_features(pixels).float()
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=0.01)


def test_no_batch_output_outlives_the_next_batch(fitted_trainer, cached_data):
    pixels = list(cached_data.train.pixels[:10]) * 7
    references = []

    def select_corners(batch):
        assert all(reference() is None for reference in references[:-1])
        corners = batch[:, 0, 0]
        references.append(weakref.ref(corners))
        return (corners,)

    (corners,) = fitted_trainer.model.map_batches(select_corners, pixels)

    assert len(references) > 3
    np.testing.assert_array_equal(corners, np.stack(pixels)[:, 0, 0])


def test_later_run_never_calls_the_transformer(fitted_trainer, cached_data):
    trainer = create_trainer(cached_data, "ea-hfa", **SETTINGS, alpha=0.9)
    calls = []
    trainer.network.transformer.register_forward_hook(lambda *arguments: calls.append(arguments))
    trainer.fit()
    assert calls == []


def test_saved_model_predicts_like_the_cached_one(fitted_trainer, cached_data, tmp_path):
    fitted_trainer.model.save(tmp_path)
    expected = fitted_trainer.model.predict_batch(cached_data.val.pixels).probabilities
    actual = TrainedModel.load(tmp_path).predict_batch(cached_data.val.pixels).probabilities
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert expected.argmax(axis=1).tolist() == fitted_trainer.val_predictions.tolist()


def test_resumed_run_equals_an_uninterrupted_one(fitted_trainer, cached_data, tmp_path):
    checkpoint_path = tmp_path / "checkpoint"
    with pytest.raises(InterruptedError):
        create_trainer(cached_data, "ea-hfa", **SETTINGS).fit(
            InterruptAfterEpoch(), checkpoint_path
        )
    model = create_trainer(cached_data, "ea-hfa", **SETTINGS).fit(checkpoint_path=checkpoint_path)
    assert flatten_weights(model.network).equal(flatten_weights(fitted_trainer.network))


def test_warm_start_refits_the_probe_on_all_images(fitted_trainer, cached_data):
    initial_model = replace(fitted_trainer.model, classes=CLASSES)
    train, val = (
        replace(split, labels=3 - split.labels) for split in (cached_data.train, cached_data.val)
    )
    swapped_data = replace(cached_data, train=train, val=val)
    config = create_run_config("ea-hfa", **SETTINGS | {"epochs": 1})
    model = Trainer(config, swapped_data, CPU, initial_model, 0.5).fit()
    actual = model.network.probe.linear.weight.flip(0).flatten()
    expected = initial_model.network.probe.linear.weight.flatten()
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.95


def test_warm_start_keeps_the_cnn_backbone_at_its_lower_rate(fitted_trainer, cached_data):
    settings = fitted_trainer.model.network_settings | {"pretrained": True}
    initial_model = replace(fitted_trainer.model, network_settings=settings)
    network = Trainer(fitted_trainer.config, cached_data, CPU, initial_model).network
    assert set(network.get_pretrained_parameters()) == set(network.cnn.backbone.parameters())


def test_bf16_prediction_agrees_with_float32(fitted_trainer, cached_data, monkeypatch):
    monkeypatch.setattr(torch_predictor, "estimate_cpu_work", lambda model: float("inf"))
    for module in (torch_predictor, hardware):
        monkeypatch.setattr(module, "has_native_bf16", lambda device: True)
    model = replace(fitted_trainer.model, feature_cache=None)
    pixels = cached_data.val.pixels
    predictions = torch_predictor.TorchPredictor(model).predict_batch(pixels)
    assert predictions.labels == model.predict_batch(pixels).labels


def test_transformer_backbone_trains_without_a_cnn():
    settings = {"backbone": "test_vit", "image_size": IMAGE_SIZE, "epochs": 1, "start_size": 0.5}
    trainer = create_trainer(network="ea-hfa", **settings)
    trainer.fit()
    assert trainer.network.member_names == ("head", "probe")
    assert trainer.history[-1]["val_accuracy"] > 1.5 / len(CLASSES)
