"""Load registered models for an evaluation, each with the images that it has seen."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from plantmodels.data.manifest import Manifest
from plantmodels.data.store import DatasetStore
from plantmodels.evaluation.image_results import ModelIdentity
from plantmodels.evaluation.overlap import TrainingData
from plantmodels.inference.trained_model import TrainedModel
from tasks.registry.model_registry import ModelRegistry

logger = logging.getLogger(__name__)

# The tags that name a version whose weights or outputs a model was trained from.
ANCESTOR_TAGS = ("warm_from", "distilled_from")


@dataclass(frozen=True)
class EvaluatedModel:
    """A registered version. `name` is the alias or the version number that the user gave."""

    name: str
    version: str
    model: TrainedModel
    training_data: TrainingData
    is_overlap_checked: bool  # False if the workspace lacks a dataset version of its lineage

    def get_identity(self, current_names: Mapping[str, str]) -> ModelIdentity:
        """Return what scoring needs, given the current name of each of the model's classes."""
        classes = frozenset(current_names[name] for name in self.model.classes)
        return ModelIdentity(
            self.name, self.version, classes, self.is_overlap_checked, self.model.severity_grades
        )


def load_evaluated_model(registry: ModelRegistry, store: DatasetStore, name: str) -> EvaluatedModel:
    """Load the version that `name` refers to, and the training data of its whole lineage."""
    version = registry.resolve_version(name)
    model = registry.load_model(version)
    if not model.calibration:
        logger.warning("Version %s is not calibrated, and flags no photo as unfamiliar.", version)
    manifests = _load_lineage_manifests(registry, store, version)
    available_manifests = [manifest for manifest in manifests if manifest is not None]
    is_complete = len(available_manifests) == len(manifests)
    if not is_complete:
        available_manifests.append(store.load_manifest())  # the closest substitute
    training_data = TrainingData.from_manifests(available_manifests)
    return EvaluatedModel(name, version, model, training_data, is_complete)


def _load_lineage_manifests(
    registry: ModelRegistry, store: DatasetStore, version: str
) -> list[Manifest | None]:
    """Return the dataset versions of `version` and its ancestors, with None for a missing one."""
    tags_by_version = {
        str(model_version.version): model_version.tags for model_version in registry.list_versions()
    }
    manifests: dict[str, Manifest | None] = {}
    lineage = [version]
    for ancestor in lineage:
        tags = tags_by_version.get(ancestor, {})
        lineage += {tags[key] for key in ANCESTOR_TAGS if key in tags}.difference(lineage)
        dataset_version = tags.get("dataset_version", "").partition("+")[0]
        manifest_id = f"{dataset_version}+{tags.get('split_overlay', '')}"
        if manifest_id in manifests:
            continue
        if store.has_version(dataset_version):
            manifests[manifest_id] = store.load_manifest(manifest_id)
        else:
            manifests[manifest_id] = None
            logger.warning(
                "This workspace lacks the dataset version (%s) of model version %s, so its "
                "overlap with training may be missed. `plantlab data versions` fetches the "
                "versions in the remote.",
                dataset_version or "unknown",
                ancestor,
            )
    return list(manifests.values())
