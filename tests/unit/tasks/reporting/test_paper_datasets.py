import pytest

from plantmodels.data.labels.public_datasets import AI_CHALLENGER_CLASS_MAP, PLANTDOC_CLASS_MAP
from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.config.studies import load_study, load_study_definitions
from tasks.reporting.published import (
    PAPER_DATASETS,
    identify_paper_dataset,
    list_protocol_differences,
)

TOMATO_CLASSES = PAPER_DATASETS["plantvillage-tomato"].classes
PLANTVILLAGE_FILE_NAME = f"{'a' * 36}___RS_HL 1.JPG"


def create_manifest(labels, path="", domains=("lab",)):
    return Manifest(
        [
            ImageRecord(f"{index:05}", "", path, label, domains[index % len(domains)])
            for index, label in enumerate(labels)
        ]
    )


def test_plantvillage_subsets_have_the_published_class_counts():
    assert len(TOMATO_CLASSES) == 10
    assert len(PAPER_DATASETS["plantvillage-16"].classes) == 16


def test_built_in_studies_cite_only_known_datasets(params_path):
    for definition in load_study_definitions(params_path).values():
        assert definition.published.keys() <= PAPER_DATASETS.keys()


@pytest.mark.parametrize(
    ("labels", "path", "expected_name"),
    [
        (TOMATO_CLASSES, PLANTVILLAGE_FILE_NAME, "plantvillage-tomato"),
        (AI_CHALLENGER_CLASS_MAP.values(), "", "ai-challenger-tomato"),
        (sorted(PLANTDOC_CLASS_MAP.values())[1:], "", "plantdoc"),
    ],
)
def test_paper_dataset_is_identified(labels, path, expected_name):
    assert identify_paper_dataset(create_manifest(labels, path)) == expected_name


@pytest.mark.parametrize(
    ("path", "domains"), [("IMG_1.jpg", ("lab",)), (PLANTVILLAGE_FILE_NAME, ("lab", "field"))]
)
def test_matching_classes_alone_identify_no_dataset(path, domains):
    assert not identify_paper_dataset(create_manifest(TOMATO_CLASSES, path, domains))


def test_protocol_differences_name_changed_hyperparameters_and_split(params_path):
    paper_study = load_study(params_path, "ea-hfa", "paper", ())
    study = load_study(params_path, "ea-hfa", "paper", ["train.epochs=3", "data.overlay=none"])
    manifest = create_manifest(TOMATO_CLASSES, PLANTVILLAGE_FILE_NAME)
    differences = " ".join(list_protocol_differences(study, paper_study, manifest))
    assert "ResNet-101: epochs 3 (paper: 150)." in differences
    assert "random-7-1-2" in differences


def test_protocol_differences_name_mixed_precision(params_path):
    paper_study = load_study(params_path, "ea-hfa", "paper", ())
    study = load_study(params_path, "ea-hfa", "paper", ["train.precision=auto"])
    manifest = create_manifest(TOMATO_CLASSES, PLANTVILLAGE_FILE_NAME)
    differences = " ".join(list_protocol_differences(study, paper_study, manifest))
    assert "precision auto (paper: float32)" in differences
