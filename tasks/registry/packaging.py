"""Package a saved model as an MLflow pyfunc model, and register it.

The package contains the inference code, so it loads where plantlab is not installed. MLflow only
prepends that code to `sys.path`, and Python imports a package name once per process. The code is
therefore renamed to `plantmodels_<content hash>`, which lets one process use an installed
`plantmodels` and models from any number of releases, each with its own code.
"""

import hashlib
import importlib.metadata
import platform
import re
import shutil
import tempfile
from pathlib import Path

import yaml
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import add_to_model
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Map

import plantmodels
from tasks.registry.model_registry import PYFUNC_ARTIFACT_PATH, SAVED_MODEL_PATH, ModelRegistry
from tasks.registry.network_code import bundle_network_code

PACKAGE_DIRECTORY = Path(plantmodels.__file__).parent
PACKAGE_NAME_PATTERN = re.compile(rb"\bplantmodels\b")
# The import contracts keep `plantmodels.inference` from importing these.
EXCLUDED_SUBPACKAGES = ("audit", "evaluation", "training")
ENTRY_SCRIPT_PATH = Path(__file__).with_name("pyfunc_model.py")
CODE_DIRECTORY_NAME = "code"
INFERENCE_REQUIREMENTS = (
    "mlflow",
    "numpy",
    "pandas",
    "pillow",
    "pillow-heif",
    "safetensors",
    "timm",
    "torch",
    "torchvision",
)
SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("binary", "image")]),
    outputs=Schema(
        [
            ColSpec("string", "label"),
            ColSpec("double", "confidence"),
            ColSpec("string", "status"),
            ColSpec("string", "error"),
            ColSpec(Array("string"), "additional_labels", required=False),
            ColSpec("string", "severity", required=False),
            ColSpec(Map("double"), "probabilities", required=False),
            ColSpec(Array("double"), "embedding", required=False),
        ]
    ),
    params=ParamSchema(
        [ParamSpec(name, "boolean", False) for name in ("probabilities", "embeddings")]
    ),
)


def register_model(
    registry: ModelRegistry, model_directory: Path, run_id: str, tags: dict[str, str]
) -> str:
    """Register the saved model in `model_directory`, and return its version.

    Idempotent by `run_id`: a retry or a resumed sweep gets the run's existing version.
    """
    client = registry.client
    for model_version in client.search_model_versions(f"run_id = '{run_id}'"):
        if model_version.name == registry.name:
            return str(model_version.version)

    with tempfile.TemporaryDirectory() as temporary_directory:
        write_pyfunc_model(model_directory, Path(temporary_directory))
        client.log_artifacts(run_id, temporary_directory, PYFUNC_ARTIFACT_PATH)
    try:
        client.create_registered_model(registry.name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{PYFUNC_ARTIFACT_PATH}"
    return str(client.create_model_version(registry.name, source, run_id, tags).version)


def write_pyfunc_model(model_directory: Path, output_directory: Path) -> None:
    """Write the saved model in `model_directory` in MLflow's models-from-code layout.

    `mlflow.pyfunc.save_model` produces the same files, but it also runs the entry script, which
    would import the renamed package into this process.
    """
    shutil.copytree(model_directory, output_directory / SAVED_MODEL_PATH)
    _write_code(output_directory)
    bundle_network_code(model_directory, output_directory / CODE_DIRECTORY_NAME)
    _write_environment_files(output_directory)
    metadata = Model(signature=SIGNATURE)
    add_to_model(
        metadata,
        loader_module="mlflow.pyfunc.loaders.code_model",
        code=CODE_DIRECTORY_NAME,
        conda_env="conda.yaml",
        python_env="python_env.yaml",
        model_code_path=ENTRY_SCRIPT_PATH.name,
        artifacts={"model": {"path": SAVED_MODEL_PATH, "uri": SAVED_MODEL_PATH}},
        streamable=False,
    )
    metadata.model_size_bytes = sum(path.stat().st_size for path in model_directory.iterdir())
    metadata.save(output_directory / "MLmodel")


def _write_code(output_directory: Path) -> None:
    """Write the entry script and the inference code, with the package renamed in both."""
    sources = _read_inference_sources()
    package_name = f"plantmodels_{_hash_sources(sources)}"
    package_directory = output_directory / CODE_DIRECTORY_NAME / package_name
    sources_by_path = {package_directory / path: source for path, source in sources.items()}
    sources_by_path[output_directory / ENTRY_SCRIPT_PATH.name] = ENTRY_SCRIPT_PATH.read_bytes()
    for path, source in sources_by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PACKAGE_NAME_PATTERN.sub(package_name.encode(), source))


def _read_inference_sources() -> dict[str, bytes]:
    """Return the content of each bundled module, by its path inside the package."""
    sources = {}
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        if relative_path.parts[0] not in EXCLUDED_SUBPACKAGES:
            sources[relative_path.as_posix()] = path.read_bytes()
    return sources


def _hash_sources(sources: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for path, source in sources.items():
        digest.update(f"{path}\0{len(source)}\0".encode() + source)
    return digest.hexdigest()[:12]


def _write_environment_files(output_directory: Path) -> None:
    """Write the requirements in the formats of MLflow's environment managers."""
    python_version = platform.python_version()
    requirements = [_pin_requirement(name) for name in INFERENCE_REQUIREMENTS]
    conda_environment = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python_version}", "pip", {"pip": requirements}],
    }
    python_environment = {
        "python": python_version,
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": ["-r requirements.txt"],
    }
    (output_directory / "requirements.txt").write_text("\n".join(requirements))
    (output_directory / "conda.yaml").write_text(yaml.safe_dump(conda_environment))
    (output_directory / "python_env.yaml").write_text(yaml.safe_dump(python_environment))


def _pin_requirement(name: str) -> str:
    # PyPI has no local versions, such as `2.7.1+cu128`.
    public_version = importlib.metadata.version(name).partition("+")[0]
    return f"{name}=={public_version}"
