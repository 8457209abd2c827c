"""Add a custom network's code to its MLflow model."""

import json
from pathlib import Path

from plantmodels.inference.trained_model import METADATA_FILENAME
from plantmodels.networks.custom.config import CODE_HASH_KEY
from plantmodels.networks.custom.factory import load_factory


def bundle_network_code(model_directory: Path, code_directory: Path) -> None:
    """Copy the code of the saved model's factory, if it has one, to MLflow's `code_directory`.

    MLflow adds that directory to `sys.path`, where an allowed network's snapshot is found.
    """
    metadata = json.loads((model_directory / METADATA_FILENAME).read_text())
    code_hash = metadata.get("settings", {}).get(CODE_HASH_KEY)
    if code_hash:
        load_factory(metadata["network"], code_hash).source.save_snapshot(code_directory)
