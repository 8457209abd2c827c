"""A workspace that commit 7e87027 wrote gives the same tables and predictions today."""

import csv

import pytest

from tests.support.golden_workspace import GOLDEN_DIRECTORY, extract_golden_workspace
from tests.support.workspace_harness import WorkspaceHarness

CONFIDENCE_TOLERANCE = 0.002  # CPUs differ in their support for bfloat16


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return WorkspaceHarness(extract_golden_workspace(tmp_path_factory.mktemp("released")))


def read_golden_file(file_name):
    return (GOLDEN_DIRECTORY / file_name).read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("data list", "data-list.csv"),
        ("data list --set-aside", "data-list-set-aside.csv"),
        ("data versions", "data-versions.csv"),
        ("models", "models.csv"),
        ("models --history", "models-history.csv"),
        ("models champion", "model-card.md"),
    ],
)
def test_command_output_is_unchanged(workspace, command, file_name):
    assert workspace.run(*command.split()).stdout == read_golden_file(file_name)


def test_champion_predictions_are_unchanged(workspace):
    expected_rows = list(csv.DictReader(read_golden_file("predict.csv").splitlines()))

    actual_rows = workspace.read_table("predict", "photos")

    assert list(actual_rows[0]) == list(expected_rows[0])
    actual_confidences = [float(row.pop("confidence")) for row in actual_rows]
    expected_confidences = [float(row.pop("confidence")) for row in expected_rows]
    assert actual_rows == expected_rows
    assert actual_confidences == pytest.approx(expected_confidences, abs=CONFIDENCE_TOLERANCE)
