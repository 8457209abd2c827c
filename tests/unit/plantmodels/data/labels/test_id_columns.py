"""Inferring and selecting the id columns of an annotation file."""

from collections import defaultdict

import pytest

from plantmodels.data.labels.annotation_files import AnnotationFile, read_annotation_file
from plantmodels.data.labels.leaf_ids import strip_scope
from plantmodels.data.labels.paths import PathIndex

PATHS = [f"IMG_{index}.jpg" for index in range(96)]
CROPS = ("Tomato", "Potato", "Maize", "Apple", "Grape", "Peach", "Rice", "Wheat")


def read_groups(header, get_cells, role="label", dataset_size=0, paths_without_ids=(), **options):
    """Return the sets of row indices that share an id, and the lines of the summary."""
    lines = (f"{path},class {index % 2},{get_cells(index)}\n" for index, path in enumerate(PATHS))
    data = f"file,label,{header}\n{''.join(lines)}".encode()
    summary = []
    file = AnnotationFile("a.csv", data, on_summary=summary.extend, **options)
    groups = defaultdict(set)
    rows = read_annotation_file(file, role, PathIndex(PATHS), dataset_size, set(paths_without_ids))
    for index, row in enumerate(rows):
        if "group" in row.values:
            groups[row.values["group"]].add(index)
    return list(groups.values()), "\n".join(summary)


def create_groups(size):
    return [set(range(start, start + size)) for start in range(0, len(PATHS), size)]


@pytest.mark.parametrize("header", ["Plant No.", "plant", "Tree", "specimen", "group", "treeCode"])
@pytest.mark.parametrize("format_id", [str, "T-{}".format, lambda number: chr(ord("A") + number)])
def test_id_column_is_used_by_default(header, format_id):
    groups, _ = read_groups(header, lambda index: format_id(index // 4))
    assert groups == create_groups(4)


@pytest.mark.parametrize(
    ("header", "get_cell"),
    [
        ("Plant", lambda index: CROPS[index % 8]),
        ("plant", lambda index: ("番茄", "玉米")[index // 48]),
        ("group", lambda index: ("control", "sprayed")[index // 48]),
        ("group", lambda index: f"T{index // 16}"),
        ("tree", lambda index: index // 32),
        ("tree", lambda index: max(index, 40)),
        ("plant", lambda index: index % 2),
    ],
)
def test_categorical_column_is_reported_and_not_used(header, get_cell):
    groups, summary = read_groups(header, get_cell)
    assert groups == []
    assert f"'{header}' is not used as an id" in summary
    assert read_groups(header, get_cell, id_column=header)[0]
    assert read_groups(f"{header} id", get_cell)[0]


def test_few_trees_are_ids_when_the_dataset_is_large():
    groups, _ = read_groups(
        "tree", lambda index: index // 32, dataset_size=1000, paths_without_ids={"other.jpg"}
    )
    assert groups == create_groups(32)


def test_unused_column_stays_unused_as_the_dataset_grows():
    groups, _ = read_groups(
        "tree", lambda index: index // 32, dataset_size=1000, paths_without_ids=PATHS
    )
    assert groups == []


@pytest.mark.parametrize("role", ["label", "group"])
@pytest.mark.parametrize(
    ("header", "get_cells"),
    [
        ("leaf,plot,plant", lambda index: f"{index // 4 % 2},{index // 24},{index // 8 % 3}"),
        ("Plant,leaf", lambda index: f"{CROPS[index // 12]},{index // 4 % 3}"),
        ("plant,leaf", lambda index: f"{'' if index % 8 else index // 8},{index // 4 % 2}"),
        ("sample,leaf", lambda index: f"{index},{index // 4}"),
        ("plant,leaf", lambda index: f"{index // 4},{('upper', 'lower')[index % 2]}"),
        ("group,leaf", lambda index: f"{('before', 'after')[index % 2]},{index // 4}"),
    ],
)
def test_several_id_columns_identify_the_finest_unit(header, get_cells, role):
    assert read_groups(header, get_cells, role)[0] == create_groups(4)


def test_id_option_selects_columns():
    def get_cells(index):
        return f"{index // 8},{index // 4 % 2}"

    assert read_groups("plant,leaf", get_cells, id_column="Plant")[0] == create_groups(8)
    assert read_groups("bush,shoot", get_cells, id_column="bush,shoot")[0] == create_groups(4)
    assert read_groups("plant,leaf", get_cells, id_column="none")[0] == []


def test_replaced_file_has_new_ids_and_extended_file_keeps_them():
    def read_ids(*paths):
        data = "file,leaf\n" + "".join(f"{path},1\n" for path in paths)
        rows = read_annotation_file(
            AnnotationFile("ids.csv", data.encode()), "group", PathIndex(PATHS)
        )
        return {row.values["group"] for row in rows}

    assert read_ids(*PATHS[:2]) == read_ids(*PATHS[:4]) != read_ids(*PATHS[2:4])
    assert set(map(strip_scope, read_ids(*PATHS[:2]))) == {"1"}
