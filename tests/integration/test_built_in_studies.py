"""Train and tabulate every variant of every built-in study, at a minimal size and in-process."""

from dataclasses import replace

import numpy as np
import pytest

from plantmodels.common.memory import retain_freed_memory
from plantmodels.config import DecodeSpec
from plantmodels.data.image_dataset import ImageDataset
from plantmodels.data.manifest import Manifest
from plantmodels.data.splitting.overlays import apply_overlay
from plantmodels.evaluation.cost import measure_cost
from plantmodels.evaluation.evaluators import predict_split, try_evaluator
from plantmodels.evaluation.faithfulness import measure_faithfulness
from plantmodels.evaluation.saliency import compute_saliency_maps
from plantmodels.training.inputs import TrainingData
from plantmodels.training.trainer import Trainer
from tasks.config.studies import load_study, load_study_definitions
from tasks.reporting import measurement_tables, score_tables
from tasks.reporting.contents import RunEvaluation, VariantSummary
from tasks.runs.result import RunResult
from tasks.runs.spec import RunSpec
from tests.conftest import REPOSITORY_ROOT
from tests.support.training import CPU, create_pixel_cache, create_trainer

PARAMS_PATH = REPOSITORY_ROOT / "params.yaml"
SKIPPED_STUDY_NAMES = (
    "image-size",
    "leave-one-out",  # it has no variants without a column
    "pltransformer-significance",  # its variants are among those of `pltransformer`
)
SLOW_STUDY_NAMES = ("ea-hfa", "pltransformer")  # their baselines are full-sized networks
STUDY_NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_STUDY_NAMES else [])
    for name in load_study_definitions(PARAMS_PATH)
    if name not in SKIPPED_STUDY_NAMES
]
OVERRIDES = [
    "networks.ea-hfa.backbone=test_resnet",
    "sweep.seeds=[1]",
    "train.batch_size=2",
    "train.epochs=1",
    "train.passes=0.01",
]
DECODE_SIZE = 64


@pytest.fixture(scope="module", autouse=True)
def reuse_heap_pages():
    """Without this, each large tensor of the baselines is mapped and faulted in anew."""
    with retain_freed_memory():
        yield


@pytest.fixture(scope="module")
def pixel_cache(sample_directory, tmp_path_factory):
    return create_pixel_cache(sample_directory, tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module")
def two_domain_manifest(pixel_cache):
    records = pixel_cache.store.load_manifest().records
    domains = ("lab", "field")
    return Manifest(
        [replace(record, domain=domains[index % 2]) for index, record in enumerate(records)]
    )


def load_images(pixel_cache, manifest, split, max_count=None):
    records = manifest.get_split(split)[:max_count]
    labels = np.array([manifest.classes.index(record.label) for record in records])
    return ImageDataset(pixel_cache.load_pixels(records, DecodeSpec(DECODE_SIZE)), labels)


def train_and_evaluate(study_run, pixel_cache, manifest):
    """Train `study_run`, and return its trainer and its evaluation on four test images."""
    if study_run.overlay:
        manifest = apply_overlay(manifest, study_run.overlay)
    train = load_images(pixel_cache, manifest, "train")
    val = load_images(pixel_cache, manifest, "val", max_count=2)
    trainer = Trainer(
        study_run.config, TrainingData(manifest.id, manifest.classes, train, val), CPU
    )
    model = trainer.fit()
    test_manifest = replace(manifest, records=manifest.get_split("test")[:4])
    predictions = predict_split("test", model, pixel_cache, test_manifest)
    result = RunResult(RunSpec("study", study_run.config, manifest.id), history=trainer.history)
    return trainer, RunEvaluation(result, test_manifest, predictions)


@pytest.mark.parametrize("study_name", STUDY_NAMES)
def test_every_variant_trains_and_is_tabulated(
    pixel_cache, two_domain_manifest, study_name, monkeypatch
):
    # On the large baselines, each iteration takes seconds.
    monkeypatch.setattr("plantmodels.training.muon.NEWTON_SCHULZ_ITERATIONS", 0)
    study = load_study(PARAMS_PATH, study_name, "debug", OVERRIDES)
    variants = []

    for variant_name, study_runs in study.runs_by_variant.items():
        evaluations = []
        for study_run in study_runs:
            trainer, evaluation = train_and_evaluate(study_run, pixel_cache, two_domain_manifest)
            evaluations.append(evaluation)
        variants.append(VariantSummary(variant_name, evaluations))
        pixels = trainer.data.val.pixels[0]
        grad_cam, *_ = compute_saliency_maps(trainer.model, pixels, always_include_grad_cam=True)
        assert grad_cam.heatmap.size > 0

    distinct_variants = {tuple(study_runs) for study_runs in study.runs_by_variant.values()}
    assert len(distinct_variants) == len(variants)
    table = score_tables.create_results_table(variants)
    assert [row[0] for row in table.rows] == list(study.definition.variants)
    assert {row[1].value for row in table.rows} == {study.definition.folds or 1}
    assert len(score_tables.create_averages_table(variants).header) == 7


def test_failing_evaluator_returns_its_cause(pixel_cache):
    def raise_index_error(*_arguments):
        raise IndexError("no test images")

    failure = try_evaluator(raise_index_error, create_trainer().model, pixel_cache, Manifest([]))

    assert failure.cause == "IndexError: no test images"


def test_cost_includes_attention_and_activation_memory():
    model = create_trainer(network="vit_tiny_patch16_224", image_size=224).model

    cost = measure_cost(model)

    assert cost.mac_count == pytest.approx(1.25e9, rel=0.02)  # DeiT-Ti's published count is 1.3e9
    assert cost.weight_bytes == 4 * cost.parameter_count
    mlp_activation_bytes = 197 * 768 * 4
    assert mlp_activation_bytes < cost.peak_bytes - cost.weight_bytes < 20 * 2**20
    table = measurement_tables.create_cost_table([VariantSummary("ViT", [], cost=cost)])
    assert table.rows[0][1].value == cost.parameter_count / 1e6


@pytest.mark.slow
def test_local_scores_select_points_on_lesions():
    overrides = {"local_scores": True, "alpha": 0.05, "image_size": 64, "epochs": 1, "passes": 10}
    trainer = create_trainer(network="ea-hfa", **overrides)
    val = trainer.data.val
    labels = [trainer.data.classes[index] for index in val.labels]

    metrics = measure_faithfulness(trainer.fit(), val.pixels, labels)

    variant = VariantSummary("EA-HFA", [], faithfulness=[metrics])
    overlap_table, deletion_table, _ = measurement_tables.create_faithfulness_tables([variant])
    *_, selected_overlap, _, random_overlap = overlap_table.rows[0]
    *_, selected_deletion, _, random_deletion = deletion_table.rows[0]
    assert selected_overlap.value > 2 * random_overlap.value
    assert selected_deletion.value > random_deletion.value
