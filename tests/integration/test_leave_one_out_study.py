"""`plantlab study leave-one-out`, from a sheet of farms to the report's table."""

import csv

import pytest

from tests.support.field_sheet import FARMS, write_field_sheet

OVERRIDES = ("train.epochs=1", "train.passes=0.2", "train.image_size=32")


@pytest.mark.slow
def test_each_farm_is_scored_unseen_and_seen(empty_workspace, sample_directory, ray_cluster):
    workspace = empty_workspace
    sheet_path = write_field_sheet(sample_directory, workspace.root / "farms.csv")
    workspace.run("data", "add", sample_directory, "--labels", sheet_path)

    workspace.run("study", "leave-one-out", *(f"--set={override}" for override in OVERRIDES))

    table_path = workspace.root / "study-results/leave-one-out/tables/column-1.csv"
    rows = list(csv.DictReader(table_path.read_text().splitlines()))
    assert [(row["Variant"], row["Farm"]) for row in rows] == [
        (variant, farm) for variant in ("Left out", "Usual splits") for farm in FARMS
    ]
    farm_image_count = len(list(sample_directory.glob("*/*"))) / len(FARMS)
    assert {float(row["Photos"]) for row in rows[: len(FARMS)]} == {farm_image_count}
