"""Overlap of evaluated images with training data, and their groups."""

import hashlib
from functools import cache

import numpy as np
import pytest
from PIL import Image

from plantmodels.data.deduplication.signatures import compute_signature
from plantmodels.data.manifest import REJECT_SPLIT, ImageRecord, Manifest
from plantmodels.evaluation import overlap
from plantmodels.evaluation.image_results import ImageResult
from plantmodels.evaluation.overlap import TrainingData, assign_groups_and_overlaps
from tests.support.images import encode_image

SIGNATURES = {}


@cache
def draw_image(seed):
    noise = np.random.default_rng(seed).integers(0, 256, (20, 20, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((160, 160), Image.Resampling.BICUBIC)


def create_record(image, quality=95, label="rust", **fields):
    data = encode_image(image, "JPEG", quality=quality)
    sha256 = hashlib.sha256(data).hexdigest()
    if sha256 not in SIGNATURES:
        SIGNATURES[sha256] = compute_signature(data)
    return ImageRecord(sha256, "origin", f"{sha256}.jpg", label, "lab", **fields)


def match_records(records, *datasets):
    """Return a result for each of `records`, given the dataset records of each model."""
    results = [ImageResult(record) for record in records]
    training_data = [
        TrainingData.from_manifests([Manifest.from_records(dataset)]) for dataset in datasets
    ]
    assign_groups_and_overlaps(
        results,
        lambda block: [SIGNATURES[record.sha256] for record in block],
        training_data,
        {sha256: SIGNATURES[sha256] for data in training_data for sha256 in data.records_by_hash},
    )
    return results


def list_kinds(results, model_index=0):
    overlaps = [result.overlaps.get(model_index) for result in results]
    return [overlap and overlap.kind for overlap in overlaps]


@pytest.mark.parametrize("block_size", [2, 100])
def test_transformed_copies_name_their_training_image(monkeypatch, block_size):
    monkeypatch.setattr(overlap, "BLOCK_SIZE", block_size)
    training = [create_record(draw_image(seed), split="train") for seed in range(5)]
    records = [
        create_record(draw_image(0)),
        create_record(draw_image(1), quality=60),
        create_record(draw_image(2).resize((120, 120))),
        create_record(draw_image(3).transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
        create_record(draw_image(4).transpose(Image.Transpose.ROTATE_90)),
        create_record(draw_image(5)),
    ]

    results = match_records(records, training)

    assert list_kinds(results) == ["exact copy", *["near-duplicate"] * 4, None]
    assert [result.overlaps[0].training_record for result in results[:5]] == training


def test_only_fitted_splits_and_reject_examples_overlap():
    splits = ("train", "val", REJECT_SPLIT, "gate", "test")
    dataset = [create_record(draw_image(seed), split=split) for seed, split in enumerate(splits)]
    assert list_kinds(match_records(dataset, dataset)) == [*["exact copy"] * 3, None, None]


def test_each_model_has_its_own_overlap():
    records = [create_record(draw_image(seed), split="train") for seed in range(3)]
    results = match_records(records, records[:1], records[:2])
    assert list_kinds(results, 0) == ["exact copy", None, None]
    assert list_kinds(results, 1) == ["exact copy", "exact copy", None]


def test_many_copies_in_source_do_not_hide_training_image():
    training = [create_record(draw_image(seed), quality=50, split="train") for seed in range(3)]
    records = [create_record(draw_image(0), quality=quality) for quality in range(60, 100, 3)]
    assert list_kinds(match_records(records, training)) == ["near-duplicate"] * len(records)


def test_shared_leaf_id_is_overlap():
    training = [create_record(draw_image(0), split="train", leaf_ids=("7",))]
    records = [create_record(draw_image(seed), leaf_ids=(str(seed),)) for seed in (7, 8)]
    assert list_kinds(match_records(records, training)) == ["leaf id", None]


def test_leaf_id_of_a_copy_extends_its_overlap():
    training = [create_record(draw_image(0), split="train")]
    records = [create_record(draw_image(seed), leaf_ids=(leaf,)) for seed, leaf in enumerate("aab")]
    assert list_kinds(match_records(records, training)) == ["exact copy", "leaf id", None]


def test_copies_within_source_share_group():
    records = [create_record(draw_image(0), quality) for quality in (95, 95, 70)]
    *copies, other = match_records([*records, create_record(draw_image(1))], [])
    assert len({result.record.group for result in copies}) == 1
    assert other.record.group not in ("", copies[0].record.group)


def test_leaf_id_groups_images_of_different_blocks(monkeypatch):
    monkeypatch.setattr(overlap, "BLOCK_SIZE", 1)
    records = [create_record(draw_image(seed), leaf_ids=(leaf,)) for seed, leaf in enumerate("aab")]
    first, second, third = (result.record.group for result in match_records(records, []))
    assert first == second != third
