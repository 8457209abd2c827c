import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.config import TrainingConfig
from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.config.loader import load_settings
from tasks.datasets.review.entry import ReviewEntry
from tasks.pipeline.distillation import (
    configure_student,
    list_trainable_hashes,
    select_student_overrides,
)


def test_student_has_no_transformer(params_path):
    settings = configure_student(load_settings(params_path, network="ea-hfa"))
    assert settings.run_configs["ea-hfa"].model.transformer == "none"


@pytest.mark.parametrize(
    ("key", "value"), [("data.overlay", "random-7-1-2"), ("networks.ea-hfa.backbone", "test_vit")]
)
def test_unusable_setting_is_refused_by_its_value(params_path, key, value):
    settings = load_settings(params_path, overrides=[f"{key}={value}"], network="ea-hfa")
    with pytest.raises(PlantlabError, match=value):
        configure_student(settings)


def test_queued_images_of_held_out_leaves_are_left_out():
    manifest = Manifest(
        [
            ImageRecord(split, "", "", "rust", "lab", split=split, leaf_ids=(split,))
            for split in ("train", "gate")
        ]
    )
    entries = {
        "no id": ReviewEntry(""),
        "training leaf": ReviewEntry("", leaf_ids=["train"]),
        "gate leaf": ReviewEntry("", leaf_ids=["gate"]),
        "reserved": ReviewEntry("", split="test", leaf_ids=["new"]),
        "reserved leaf": ReviewEntry("", leaf_ids=["new"]),
    }
    assert list_trainable_hashes(entries, manifest) == ["no id", "training leaf"]


@pytest.mark.parametrize(("image_count", "expected_passes"), [(300, 16), (1200, 4), (9000, 1)])
def test_unlabeled_images_do_not_multiply_min_steps(image_count, expected_passes):
    config = TrainingConfig(epochs=4, min_steps=600).enforce_min_steps(300)
    assert config.spread_passes(300 / image_count).passes == expected_passes


@pytest.mark.parametrize(("image_count", "expected_zoom"), [(1500, 2), (5000, 1)])
def test_student_zooms_only_on_a_small_dataset(params_path, image_count, expected_zoom):
    overrides = select_student_overrides(image_count)
    settings = load_settings(params_path, overrides=overrides, network="pltransformer")
    assert settings.run_configs["pltransformer"].training.zoom == expected_zoom
