"""`predict` and `serve` in this process, with a champion in a real MLflow registry."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from tasks.common.workspace import Workspace
from tasks.registry.loading import load_registered_model
from tasks.registry.model_registry import open_registry
from tasks.serving import reloader as reloader_module
from tests.support.inference import GOLDEN_DIRECTORY
from tests.support.serving import run_server
from tests.support.waiting import wait_until

LEAF_PATH = GOLDEN_DIRECTORY / "images" / "synthetic_healthy.png"


def test_predict_explains_readable_images_and_skips_its_output(workspace_with_champion, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        shutil.copy(LEAF_PATH, tmp_path / name / "leaf.png")
    (tmp_path / "broken.jpg").write_text("x")
    stripes_path = GOLDEN_DIRECTORY / "images" / "stripes.png"

    stripes_row, broken_row, *leaf_rows = workspace_with_champion.read_table(
        "predict", stripes_path, tmp_path, "--explain", tmp_path / "maps"
    )

    assert stripes_row["status"] == "unfamiliar"
    assert broken_row["explanation"] == ""
    assert len(leaf_rows) == len({row["explanation"] for row in leaf_rows}) == 2
    with Image.open(leaf_rows[0]["explanation"]) as explanation:
        assert explanation.width >= 640


def test_predict_writes_a_lesion_map_for_each_readable_image(workspace_with_champion, tmp_path):
    sizes = {"a": (90, 60), "b": (50, 70)}
    for name, size in sizes.items():
        (tmp_path / name).mkdir()
        Image.open(LEAF_PATH).resize(size).save(tmp_path / name / "leaf.png")
    (tmp_path / "broken.jpg").write_text("x")

    broken_row, *leaf_rows = workspace_with_champion.read_table(
        "predict", tmp_path, "--lesion-maps", tmp_path / "maps"
    )

    assert broken_row["lesion_map"] == ""
    for row, size in zip(leaf_rows, sizes.values(), strict=True):
        with Image.open(row["lesion_map"]) as lesion_map:
            assert (lesion_map.format, lesion_map.mode, lesion_map.size) == ("PNG", "L", size)


def test_registered_model_has_healthy_classes(workspace_with_champion):
    with workspace_with_champion.activate():
        _, model = load_registered_model(Workspace.find(), "champion")

    assert model.healthy_classes == ["synthetic_healthy"]


def test_no_request_fails_while_alias_moves(workspace_with_champion, monkeypatch):
    monkeypatch.setattr(reloader_module, "POLL_INTERVAL_SECONDS", 0.1)
    mlflow_client = workspace_with_champion.mlflow_client
    champion = workspace_with_champion.get_model_version("champion")
    mlflow_client.create_model_version(champion.name, champion.source, champion.run_id)
    with workspace_with_champion.activate():
        registry = open_registry(Workspace.find())
    data = LEAF_PATH.read_bytes()

    with (
        reloader_module.ModelReloader(registry, "champion") as reloader,
        run_server(reloader) as client,
        ThreadPoolExecutor() as pool,
    ):

        def is_serving_new_version():
            response = client.post("/predict?explain=true", content=data)
            return response.raise_for_status().json()["version"] == "2"

        assert not is_serving_new_version()
        pollers = [pool.submit(wait_until, is_serving_new_version, 120) for _ in range(3)]
        mlflow_client.set_registered_model_alias(champion.name, "champion", "2")
        assert all(poller.result() for poller in pollers)
