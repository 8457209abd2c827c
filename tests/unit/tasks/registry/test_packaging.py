"""The files of a pyfunc model."""

import re

import pytest
from mlflow.models import Model
from mlflow.utils.environment import _PythonEnv

from tasks.registry import packaging


@pytest.fixture
def write_model(tmp_path):
    model_directory = tmp_path / "saved"
    model_directory.mkdir()
    (model_directory / "model.json").write_text("{}")

    def write_model(name):
        packaging.write_pyfunc_model(model_directory, tmp_path / name)
        return tmp_path / name

    return write_model


def get_package_name(pyfunc_directory):
    (package_directory,) = (pyfunc_directory / "code").iterdir()
    return package_directory.name


def test_package_name_changes_only_with_the_code(write_model, tmp_path, monkeypatch):
    module_path = tmp_path / "source" / "__init__.py"
    module_path.parent.mkdir()
    monkeypatch.setattr(packaging, "PACKAGE_DIRECTORY", module_path.parent)

    module_path.write_text("THRESHOLD = 1")
    first_name = get_package_name(write_model("first"))
    repeated_name = get_package_name(write_model("repeated"))
    module_path.write_text("THRESHOLD = 2")

    assert first_name == repeated_name != get_package_name(write_model("changed"))


def test_bundled_code_never_names_the_installed_package(write_model):
    paths = list(write_model("model").rglob("*.py"))

    assert len(paths) > 20
    assert [path for path in paths if re.search(r"\bplantmodels\b", path.read_text())] == []


def test_requirements_are_pinned_to_public_versions(write_model):
    requirements = (write_model("model") / "requirements.txt").read_text().splitlines()

    assert len(requirements) == len(packaging.INFERENCE_REQUIREMENTS)
    assert all(re.fullmatch(r"[\w-]+==[\w.]+", requirement) for requirement in requirements)


def test_mlflow_reads_the_same_requirements_from_both_environment_files(write_model):
    directory = write_model("model")
    requirements = (directory / "requirements.txt").read_text().splitlines()

    assert _PythonEnv.from_conda_yaml(directory / "conda.yaml").dependencies == requirements
    assert _PythonEnv.from_yaml(directory / "python_env.yaml").dependencies == [
        "-r requirements.txt"
    ]


def test_signature_takes_encoded_images(write_model):
    signature = Model.load(write_model("model")).signature

    assert signature.inputs.input_names() == ["image"]
    assert signature.outputs.required_input_names() == ["label", "confidence", "status", "error"]
