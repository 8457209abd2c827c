"""Read flow state of format 1, and find the checkpoints that its flows left."""

import hashlib
import re
from typing import Any

from plantmodels.common.identity import get_identity_values
from plantmodels.config import RunConfig

_FORMAT_1_CONFIG_CLASSES = {
    "ea-hfa": "EAHFASettings",
    "pltransformer": "PLTransformerSettings",
    "alexnet": "ClassicSettings",
    "squeezenet1_0": "ClassicSettings",
    "squeezenet1_1": "ClassicSettings",
}
_FORMAT_1_METADATA_KEYS = {
    "kind": "kind",
    "closed": "closed",
    "identity": "identity",
    "version": "dataset_version",
    "storage": "artifact_location",
    "order": "request",
    "the search": "search_plan",
    "end of the search": "search_complete",
}


def migrate_format_1_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a format 1 `flow.json` in format 2.

    The flow keeps its file names, since its checkpoints and models may be in a bucket. Its
    throughput measurements are dropped and taken again; the plans made from them are kept.
    """
    migrated: dict[str, Any] = {"format": 2, "has_format_1_paths": True}
    for old_key, new_key in _FORMAT_1_METADATA_KEYS.items():
        if old_key in metadata:
            migrated[new_key] = metadata[old_key]
    if "confirmation" in metadata:
        counts, duration_fractions = metadata["confirmation"]
        migrated["finalist_plan"] = {
            "finalists": counts["finalists"],
            "seeds": counts["seeds"],
            "duration_fractions": duration_fractions,
        }
    return migrated


def get_format_1_file_stem(stage: str, config: RunConfig, trial_number: int) -> str:
    """Return the name that format 1 gives to the files of a sweep's run."""
    stem = re.sub(r"[^\w-]+", "-", f"{config.network} #{trial_number}")
    return f"{stem}-seed-{config.training.seed}" if stage == "confirm" else stem


def get_format_1_checkpoint_key(
    config: RunConfig, dataset_version: str, warm_start_version: str | None
) -> str:
    """Return the key under which an interrupted `train` or `retrain` of format 1 checkpointed.

    That key hashes the `repr` of the settings classes of the time, which is rebuilt here.
    """

    def format_repr(class_name: str, instance: object) -> str:
        values = get_identity_values(instance)
        fields = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"{class_name}({fields})"

    model = format_repr(_FORMAT_1_CONFIG_CLASSES.get(config.network, "TimmSettings"), config.model)
    recipe = format_repr("Recipe", config.training)
    items = [
        f"RunSettings(network={config.network!r}, model={model}, recipe={recipe})",
        repr(dataset_version),
    ]
    if warm_start_version:
        items.append(repr(warm_start_version))
    digest = hashlib.sha256(f"({', '.join(items)})".encode()).hexdigest()
    return f"checkpoints/{digest[:16]}.safetensors"
