"""`data fetch`, against a local git server with the public repositories' layouts."""

import json
import shutil

import pytest

from plantmodels.common.errors import PlantlabError
from tests.support.git_server import create_repository, run_git_server
from tests.support.workspace_driver import WorkspaceDriver

HEALTHY_TOMATO = "Tomato___healthy"
SPOTTED_CORN = "Corn_(maize)___Cercospora_leaf_spot Gray_leaf_spot"
PLANTVILLAGE_CLASSES = (
    HEALTHY_TOMATO,
    SPOTTED_CORN,
    "Tomato___Late_blight",
    "Pepper,_bell___healthy",
)
IMAGES_PER_CLASS = 8
IMAGES_PER_LEAF = 4


@pytest.fixture(scope="module")
def git_server(tmp_path_factory, sample_directory):
    root = tmp_path_factory.mktemp("public")
    paths = [
        f"village/raw/{variant}/{label}/0a{index}f___RS_HL {index:04}.JPG"
        for variant in ("color", "grayscale", "segmented")
        for label in PLANTVILLAGE_CLASSES
        for index in range(IMAGES_PER_CLASS)
    ]
    paths += [
        f"doc/{split}/{label}/leaf?size={index}.jpg"
        for split in ("train", "test")
        for label in ("Tomato leaf", "Tomato mold leaf", "Apple leaf")
        for index in range(4)
    ]
    paths.append("doc/PlantDoc_Examples.png")
    for path, image_path in zip(paths, sorted(sample_directory.glob("*/*")), strict=False):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, root / path)
    leaf_map = {
        f"rs_hl {index:04}": [
            f"{label}:::{index // IMAGES_PER_LEAF}.0" for label in PLANTVILLAGE_CLASSES
        ]
        for index in range(IMAGES_PER_CLASS)
    }
    (root / "village/leaf-map.json").write_text(json.dumps(leaf_map))
    create_repository(root / "village")
    create_repository(root / "doc")
    with run_git_server(root) as server:
        yield server


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return WorkspaceDriver(tmp_path / "workspace", monkeypatch)


def fetch_plantvillage(driver, git_server, *options):
    driver.run("data", "fetch", "plantvillage", "--from", f"{git_server.url}/village", *options)


def test_paper_subset_is_grouped_by_leaf_and_credited(driver, git_server, capsys):
    fetch_plantvillage(driver, git_server, "--paper", "pltransformer")

    records = driver.get_records()
    assert len(records) == 2 * IMAGES_PER_CLASS
    assert {record.label for record in records} == {HEALTHY_TOMATO, SPOTTED_CORN}
    leaf_groups = {
        (record.label, int(record.path[-5]) // IMAGES_PER_LEAF, record.group) for record in records
    }
    assert len(leaf_groups) == len({record.group for record in records}) == 4
    assert "CC BY-SA" in capsys.readouterr().err


def test_only_selected_classes_are_downloaded(driver, git_server):
    git_server.response_sizes.clear()

    fetch_plantvillage(driver, git_server, "--paper", "pltransformer")

    color_paths = git_server.root.glob("village/raw/color/*/*")
    assert sum(git_server.response_sizes) < 0.8 * sum(path.stat().st_size for path in color_paths)


def test_plantdoc_uses_plantvillage_class_names_and_keeps_its_test_split(driver, git_server):
    fetch_plantvillage(driver, git_server, "--paper", "pltransformer")

    driver.run("data", "fetch", "plantdoc", "--crop", "Tomato", "--from", f"{git_server.url}/doc")

    records = [record for record in driver.get_records() if record.domain == "field"]
    assert len(records) == 16
    assert {record.label for record in records} == {HEALTHY_TOMATO, "Tomato___Leaf_Mold"}
    assert "train" not in {record.split for record in records if record.path.startswith("test/")}


def test_unknown_crop_is_refused_with_a_suggestion(driver, git_server):
    with pytest.raises(PlantlabError, match=r"'tomatoes'.*did you mean 'tomato'"):
        fetch_plantvillage(driver, git_server, "--crop", "tomatoes")


def test_missing_repository_is_named(driver, git_server):
    url = f"{git_server.url}/missing"
    with pytest.raises(PlantlabError, match=f"{url} could not be fetched"):
        driver.run("data", "fetch", "plantdoc", "--from", url)
