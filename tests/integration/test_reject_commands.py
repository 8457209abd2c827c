"""`data add`, `list` and `remove` with --reject, in a workspace with DVC."""

from tests.support.dataset_harness import MINIMAL_PARAMS, DatasetHarness, write_images


def test_reject_examples_are_listed_apart_pushed_and_removed(empty_workspace, tmp_path):
    workspace = empty_workspace
    workspace.params_path.write_text(MINIMAL_PARAMS)
    workspace.run("data", "add", write_images(tmp_path / "labeled", seed=0))
    expected_rows = workspace.read_table("data", "list")

    workspace.run("data", "add", write_images(tmp_path / "other", 1, classes=["soil"]), "--reject")

    assert workspace.read_table("data", "list") == expected_rows
    assert DatasetHarness(workspace.root).is_pushed()
    first_row, second_row = workspace.read_table("data", "list", "--reject")
    workspace.run("data", "remove", first_row["path"])
    assert workspace.read_table("data", "list", "--reject") == [second_row]
