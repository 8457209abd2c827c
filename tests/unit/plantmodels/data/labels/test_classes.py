"""Resolving spellings, aliases and near-matches of class names."""

from collections import Counter

import pytest

from plantmodels.data.labels.classes import resolve_class_names
from plantmodels.data.labels.public_datasets import PLANTDOC_CLASS_MAP
from tests.support.annotations import create_manifest

NEAR_MATCHES = [
    "Tomato_Early_bligth",
    "Tomato Erly blight",
    "Early blight",
    "Early blight (tomato)",
]


def resolve_names(names, existing_classes=(), aliases=None, declared_classes=()):
    manifest = create_manifest(*existing_classes)
    return resolve_class_names(Counter(names), manifest, aliases or {}, declared_classes)


@pytest.mark.parametrize(
    "name", ["Tomato___Early_blight", "tomato early blight", "Tomato - early-blight", "EB"]
)
def test_spellings_and_aliases_resolve_to_the_existing_class(name):
    resolution = resolve_names([name], ["Tomato_Early_blight"], {"eb": "tomato early blight"})
    assert resolution.classes == {name: "Tomato_Early_blight"}


@pytest.mark.parametrize("name", NEAR_MATCHES)
def test_near_match_is_held(name):
    resolution = resolve_names([name], ["Tomato_Early_blight", "Tomato_Late_blight"])
    assert resolution.classes == {}
    assert "'Tomato_Early_blight'" in resolution.hold_reasons[name]


@pytest.mark.parametrize("name", NEAR_MATCHES)
def test_near_match_with_an_alias_to_itself_is_a_class(name):
    resolution = resolve_names([name], ["Tomato_Early_blight", "Tomato_Late_blight"], {name: name})
    assert resolution.classes == {name: name}


@pytest.mark.parametrize(
    ("existing_class", "name"),
    [
        ("Tomato_Early_blight", "Tomato_Late_blight"),
        ("tomato rot", "potato rot"),
        ("healthy", "unhealthy"),
        ("grade 1", "grade 2"),
        ("grade 1.5", "grade 15"),
        ("race A", "race B"),
        ("R+", "R-"),
        ("番茄早疫病", "番茄晚疫病"),
    ],
)
def test_distinct_name_becomes_a_class(existing_class, name):
    assert resolve_names([name], [existing_class]).classes == {name: name}


def test_rarer_misspelling_is_held_in_a_first_version():
    resolution = resolve_names({"blight": 90, "bligth": 3, "late blight": 9})
    assert list(resolution.hold_reasons) == ["bligth"]
    assert list(resolution.classes) == ["blight", "late blight"]


@pytest.mark.parametrize(
    ("existing_classes", "expected_classes"),
    [
        ([], PLANTDOC_CLASS_MAP),
        (["Tomato_healthy"], {"Tomato leaf": "Tomato_healthy"}),
        ([], {"Tomato leaf": "Tomato leaf", "Apple leaf": "Apple leaf"}),
        (list(PLANTDOC_CLASS_MAP), {"Tomato___healthy": "Tomato leaf"}),
    ],
    ids=["all-names", "known-healthy-class", "no-evidence", "reverse"],
)
def test_plantdoc_names_are_translated_only_given_evidence(existing_classes, expected_classes):
    assert resolve_names(list(expected_classes), existing_classes).classes == expected_classes


def test_declared_class_keeps_its_spelling_despite_a_near_match():
    resolution = resolve_names(["rust_severe"], ["rust"], declared_classes=["Rust severe"])
    assert resolution.classes == {"rust_severe": "Rust severe"}
