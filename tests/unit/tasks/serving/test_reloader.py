"""Reloading the served model, and selecting its thread count."""

from dataclasses import replace
from unittest.mock import Mock, patch

import pytest

from plantmodels.inference.trained_model import TrainedModel
from tasks.serving import reloader as reloader_module
from tasks.serving.reloader import ModelReloader, select_thread_count
from tests.support.inference import SAVED_MODEL_DIRECTORY


@pytest.fixture(scope="module")
def model():
    return TrainedModel.load(SAVED_MODEL_DIRECTORY)


@pytest.fixture
def registry(model):
    registry = Mock(spec=["resolve_version", "load_model"])
    registry.resolve_version.return_value = "1"
    registry.load_model.return_value = model
    return registry


def test_unchanged_version_is_not_reloaded(registry):
    ModelReloader(registry, "champion").reload_if_changed()
    registry.load_model.assert_called_once_with("1")


@pytest.mark.parametrize("failing_method", ["resolve_version", "load_model"])
def test_failure_keeps_current_model_and_warns_once(registry, failing_method):
    reloader = ModelReloader(registry, "champion")
    registry.resolve_version.return_value = "2"
    getattr(registry, failing_method).side_effect = ConnectionError

    with patch.object(reloader_module, "logger") as logger:
        reloader.reload_if_changed()
        reloader.reload_if_changed()

    assert reloader.current.version == "1"
    logger.warning.assert_called_once()


def test_reload_succeeds_after_failure(registry):
    reloader = ModelReloader(registry, "champion")
    registry.resolve_version.side_effect = [ConnectionError, "2"]
    reloader.reload_if_changed()
    reloader.reload_if_changed()
    assert reloader.current.version == "2"


@pytest.mark.parametrize(("crop_size", "expected_thread_count"), [(48, 1), (10**4, 8)])
def test_only_small_network_defaults_to_one_thread(
    model, monkeypatch, crop_size, expected_thread_count
):
    monkeypatch.delenv("OMP_NUM_THREADS")
    model = replace(model, preprocessing=replace(model.preprocessing, crop_size=crop_size))
    assert select_thread_count(model, 8) == expected_thread_count


def test_omp_num_threads_overrides_default(model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert select_thread_count(model, 8) == 8
