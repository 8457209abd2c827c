"""Identify the papers' datasets, and list how a study's protocol differs from its paper's."""

import re
from collections import defaultdict
from dataclasses import dataclass

from plantmodels.config import RunConfig
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.public_datasets import AI_CHALLENGER_CLASS_MAP, PLANTDOC_CLASS_MAP
from plantmodels.data.manifest import Manifest
from tasks.common.formatting import format_value
from tasks.config.studies import Study

PLANTVILLAGE_FILE_PATTERN = re.compile(r"[0-9a-f-]{36}___")
# These hyperparameters are not part of a paper's protocol.
IGNORED_HYPERPARAMETERS = ("seed", "micro_batch")


@dataclass(frozen=True)
class PaperDataset:
    """A dataset on which a paper reports accuracies."""

    title: str
    classes: set[str]
    size_description: str
    is_plantvillage: bool = False
    max_missing_classes: int = 0  # some distributions omit a class that has very few images


_PLANTDOC_CLASSES = set(PLANTDOC_CLASS_MAP.values())
_TOMATO_CLASSES = {name for name in _PLANTDOC_CLASSES if name.startswith("Tomato")}
_TOMATO_CLASSES.add("Tomato___Target_Spot")
_CORN_AND_POTATO_CLASSES = {
    name for name in _PLANTDOC_CLASSES if name.startswith(("Corn", "Potato"))
}
_CORN_AND_POTATO_CLASSES.update(("Corn_(maize)___healthy", "Potato___healthy"))
PAPER_DATASETS = {
    "plantvillage-tomato": PaperDataset(
        "PlantVillage's tomato photos", _TOMATO_CLASSES, "16,012", is_plantvillage=True
    ),
    "plantvillage-16": PaperDataset(
        "16 classes of PlantVillage",
        _CORN_AND_POTATO_CLASSES | (_TOMATO_CLASSES - {"Tomato___Late_blight"}),
        "about 36,900, augmented copies among them",
        is_plantvillage=True,
    ),
    "ai-challenger-tomato": PaperDataset(
        "AI Challenger's tomato photos", set(AI_CHALLENGER_CLASS_MAP.values()), "12,968"
    ),
    "plantdoc": PaperDataset("PlantDoc", _PLANTDOC_CLASSES, "about 2,500", max_missing_classes=1),
}


def identify_paper_dataset(manifest: Manifest) -> str:
    """Return the key in `PAPER_DATASETS` that `manifest` matches, or "" if it matches none.

    It must have one domain and that dataset's classes. PlantVillage is also identified by its
    file names, since other datasets share its classes.
    """
    records = manifest.records
    if len({record.domain for record in records}) != 1:
        return ""
    classes = set(map(normalize_name, manifest.classes))
    matching_count = sum(bool(PLANTVILLAGE_FILE_PATTERN.search(record.path)) for record in records)
    is_plantvillage = matching_count > len(records) / 2
    for name, dataset in PAPER_DATASETS.items():
        paper_classes = set(map(normalize_name, dataset.classes))
        if (
            classes <= paper_classes
            and len(paper_classes - classes) <= dataset.max_missing_classes
            and dataset.is_plantvillage == is_plantvillage
        ):
            return name
    return ""


def list_protocol_differences(study: Study, paper_study: Study, manifest: Manifest) -> list[str]:
    """Return sentences on how `study` differs from its paper in data, split and hyperparameters.

    `paper_study` is the same study under the shipped `paper` preset. `manifest` must match one of
    `PAPER_DATASETS`.
    """
    dataset = PAPER_DATASETS[identify_paper_dataset(manifest)]
    lines = [
        f"These {len(manifest.records):,} photos have the classes of {dataset.title}, "
        f"of which the paper has {dataset.size_description}."
    ]
    variants_by_difference = defaultdict(list)
    for variant, runs in study.runs_by_variant.items():
        if variant not in paper_study.runs_by_variant:
            continue
        run = runs[0]
        paper_run = paper_study.runs_by_variant[variant][0]
        if paper_run.overlay and run.overlay != paper_run.overlay:
            split = run.overlay or "plantlab's, by leaf"
            lines.append(f"The split is {split}, and the paper's is {paper_run.overlay}.")
        difference = _describe_config_difference(run.config, paper_run.config)
        if difference:
            variants_by_difference[difference].append(variant)
    for difference, variants in variants_by_difference.items():
        lines.append(f"{', '.join(variants)}: {difference}.")

    closing_line = (
        "The paper comes with no code, so the paper preset is plantlab's reading of it. "
        "A run's model is its last epoch"
    )
    if paper_study.definition.network == "ea-hfa":
        closing_line += ", and the per-pixel classifiers are given labels"
    lines.append(f"{closing_line}.")
    return list(dict.fromkeys(lines))


def _describe_config_difference(config: RunConfig, paper_config: RunConfig) -> str:
    values = config.to_flat_dict()
    return "; ".join(
        f"{name} {format_value(values.get(name))} (paper: {format_value(paper_value)})"
        for name, paper_value in paper_config.to_flat_dict().items()
        if values.get(name) != paper_value and name not in IGNORED_HYPERPARAMETERS
    )
