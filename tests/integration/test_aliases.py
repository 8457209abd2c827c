"""Promotions and rollbacks by hand, against a real registry."""

import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from tasks.registry import aliases
from tasks.registry.model_registry import ModelRegistry
from tasks.tracking.tracker import create_mlflow_client
from tests.support.mlflow_workspace import create_mlflow_workspace

ROLLBACK = "rollback"


@pytest.fixture(scope="module")
def workspace(workspace_factory, tmp_path_factory):
    return create_mlflow_workspace(workspace_factory, tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="module")
def client(workspace):
    return create_mlflow_client(workspace)


@pytest.fixture
def registry(client):
    return create_registry(client)


def create_registry(client):
    """Return a registry with three versions that have no files, of which 1 is the champion."""
    registry = ModelRegistry(client, uuid.uuid4().hex)
    client.create_registered_model(registry.name)
    for _ in range(3):
        client.create_model_version(registry.name, "unused")
    registry.set_alias("champion", "1")
    return registry


@settings(max_examples=12)
@given(st.lists(st.sampled_from(["1", "2", "3", ROLLBACK, ROLLBACK]), min_size=4, max_size=9))
def test_rollbacks_retrace_the_promotions(client, operations):
    registry = create_registry(client)
    registry.set_alias("previous", "2")  # as in a registry that predates the history
    champions = ["2", "1"]
    for operation in operations:
        if operation == ROLLBACK and len(champions) > 1:
            version = registry.get_aliases()["previous"]
            aliases.move_alias(registry, "champion", version, aliases.TRIGGER_ROLLBACK, "")
            champions.pop()
        elif operation not in (ROLLBACK, champions[-1]):
            aliases.move_alias(registry, "champion", operation, aliases.TRIGGER_PROMOTE, "")
            champions.append(operation)
        expected_aliases = dict(zip(("champion", "previous"), reversed(champions), strict=False))
        assert registry.get_aliases() == expected_aliases


def test_version_trained_under_an_overlay_cannot_be_promoted(workspace, registry):
    registry.set_version_tags("2", {"split_overlay": "random-7-1-2"})

    with pytest.raises(PlantlabError, match=r"Version 2 .*random-7-1-2"):
        aliases.promote_version(workspace, registry, "2", "")

    assert registry.get_aliases() == {"champion": "1"}


def test_rollback_needs_a_previous_champion(workspace, registry):
    with pytest.raises(PlantlabError, match="no earlier champion"):
        aliases.roll_back_champion(workspace, registry, "")


def test_misspelled_alias_gets_a_suggestion(registry):
    with pytest.raises(PlantlabError, match=r"'champoin'.*'champion'"):
        registry.resolve_version("champoin")
