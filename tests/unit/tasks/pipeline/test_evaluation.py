from plantmodels.data.config import DataConfig
from plantmodels.data.manifest import ImageRecord, Manifest
from tasks.pipeline.evaluation import resolve_healthy_classes

MANIFEST = Manifest(
    [
        ImageRecord("1", "", "", "control", "lab", former_labels=("0",)),
        ImageRecord("2", "", "", "rust", "lab"),
    ]
)


def test_healthy_class_is_found_under_its_former_name(caplog):
    assert resolve_healthy_classes(DataConfig(healthy=("0",)), MANIFEST) == ["control"]
    assert not caplog.records


def test_unknown_healthy_class_is_reported(caplog):
    assert resolve_healthy_classes(DataConfig(healthy=("contrl",)), MANIFEST) == []
    assert [record.levelname for record in caplog.records] == ["WARNING"]
