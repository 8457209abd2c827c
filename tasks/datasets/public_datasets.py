"""Download PlantVillage and PlantDoc from their authors' git repositories, and add them."""

import json
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from plantmodels.common.errors import PlantlabError, format_suggestion
from plantmodels.data.config import DataConfig
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.labels.names import split_words
from plantmodels.data.labels.public_datasets import PLANTDOC_CLASS_MAP
from plantmodels.data.manifest import Manifest
from plantmodels.data.sources import Source, create_directory_source
from tasks.common.console import stderr_console
from tasks.common.workspace import Workspace
from tasks.datasets.ingester import Ingester
from tasks.datasets.sparse_checkout import SparseCheckout
from tasks.datasets.transactions import open_dataset_transaction

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublicDataset:
    """A git repository of labeled images."""

    url: str
    parent_directories: tuple[str, ...]  # each holds a directory for each class
    domain: str
    credit: str


@dataclass(frozen=True)
class PaperSubset:
    """The classes that a paper uses."""

    crops: tuple[str, ...]
    excluded_classes: tuple[str, ...] = ()


PUBLIC_DATASETS = {
    "plantvillage": PublicDataset(
        "https://github.com/spMohanty/PlantVillage-Dataset",
        ("raw/color",),
        "lab",
        "PlantVillage: Hughes and Salathé 2015; Mohanty, Hughes and Salathé 2016. CC BY-SA 3.0.",
    ),
    "plantdoc": PublicDataset(
        "https://github.com/pratikkayal/PlantDoc-Dataset",
        ("train", "test"),
        "field",
        "PlantDoc: Singh, Jain, Jain, Kayal, Kumawat and Batra 2020. CC BY 4.0.",
    ),
}
PAPER_SUBSETS = {
    "ea-hfa": PaperSubset(("tomato",)),
    "pltransformer": PaperSubset(("corn", "potato", "tomato"), ("Tomato___Late_blight",)),
}
LEAF_MAP_FILE_NAME = "leaf-map.json"


def fetch_public_dataset(
    workspace: Workspace,
    config: DataConfig,
    name: str,
    crops: Iterable[str] = (),
    paper: str | None = None,
    mirror: str | None = None,
) -> Manifest:
    """Download the public dataset `name`, add it, and return the new manifest.

    Args:
        crops: Only these crops. An element may be a comma-separated list.
        paper: Only the classes of this key of `PAPER_SUBSETS`.
        mirror: The URL of a copy of the repository.
    """
    if name not in PUBLIC_DATASETS:
        suggestion = format_suggestion(name, PUBLIC_DATASETS)
        raise PlantlabError(f"There is no public set '{name}'; {suggestion}")
    if paper is not None and paper not in PAPER_SUBSETS:
        suggestion = format_suggestion(paper, PAPER_SUBSETS)
        raise PlantlabError(f"There is no paper '{paper}' (--paper); {suggestion}")
    dataset = PUBLIC_DATASETS[name]
    config = replace(config, domain=dataset.domain, class_folder="inner")

    with open_dataset_transaction(workspace) as transaction:
        checkout = SparseCheckout(mirror or dataset.url, transaction.temporary_directory / name)
        with stderr_console.status(f"Downloading {name}"):
            checkout.clone_repository()
            class_directories = checkout.list_subdirectories(dataset.parent_directories)
            selected_directories = select_class_directories(class_directories, crops, paper)
            checkout.download_files(selected_directories, [LEAF_MAP_FILE_NAME])
        logger.info("%s Fetched at commit %s.", dataset.credit, checkout.get_commit_hash()[:12])

        source = _create_source(checkout, dataset)
        manifest = transaction.store.load_manifest()
        annotations = collect_annotations(source, manifest, config, declare_all=True)
        if name == "plantvillage":
            annotations.leaf_ids |= _match_leaf_ids(source.files, _load_leaf_map(checkout))
        return Ingester(transaction, config).add_source(source, annotations)


def select_class_directories(
    class_directories: list[str], crops: Iterable[str], paper: str | None
) -> list[str]:
    """Return the `class_directories` that belong to `crops` and to `paper`, where given."""
    class_names = {directory: PurePosixPath(directory).name for directory in class_directories}
    available_crops = set(map(_get_crop, class_names.values()))
    requested_crops = {crop.strip().lower() for value in crops for crop in value.split(",")}
    unknown_crops = sorted(requested_crops - available_crops)
    if unknown_crops:
        suggestion = format_suggestion(unknown_crops[0], available_crops)
        raise PlantlabError(f"There is no crop '{unknown_crops[0]}' in this set; {suggestion}")

    subset = PAPER_SUBSETS[paper] if paper else PaperSubset(tuple(available_crops))
    selected_crops = (requested_crops or available_crops).intersection(subset.crops)
    selected_directories = [
        directory
        for directory, class_name in class_names.items()
        if _get_crop(class_name) in selected_crops
        and PLANTDOC_CLASS_MAP.get(class_name, class_name) not in subset.excluded_classes
    ]
    if not selected_directories:
        raise PlantlabError(
            f"No class of the set matches --crop ({', '.join(sorted(requested_crops)) or 'any'}) "
            f"and --paper ({paper or 'any'}); check these, and --from."
        )
    return selected_directories


def _get_crop(class_name: str) -> str:
    return split_words(PLANTDOC_CLASS_MAP.get(class_name, class_name))[0]


def _create_source(checkout: SparseCheckout, dataset: PublicDataset) -> Source:
    """Return the files in class directories. The origin is the authors' URL, for a mirror too."""
    root = checkout.directory / os.path.commonpath(dataset.parent_directories)
    source = create_directory_source(root)
    files = {path: read_file for path, read_file in source.files.items() if "/" in path}
    return replace(source, origin=dataset.url, files=files)


def _load_leaf_map(checkout: SparseCheckout) -> dict[str, list[str]]:
    paths = sorted(checkout.directory.rglob(LEAF_MAP_FILE_NAME))
    if not paths:
        raise PlantlabError(
            f"{checkout.display_url} has no {LEAF_MAP_FILE_NAME}; use another with --from."
        )
    return json.loads(paths[0].read_bytes())


def _match_leaf_ids(paths: Iterable[str], leaf_map: dict[str, list[str]]) -> dict[str, set[str]]:
    """Return the leaf id of each of `paths` that has exactly one.

    `leaf_map` is keyed by the camera's file name, which recurs across classes.
    """
    leaf_ids = {}
    for path in map(PurePosixPath, paths):
        class_name = path.parts[0]
        camera_name = path.stem.rpartition("___")[2].lower().partition("copy")[0].strip()
        candidates = leaf_map.get(camera_name, [])
        matches = {leaf_id for leaf_id in candidates if leaf_id.startswith(f"{class_name}:::")}
        if not matches:  # the map has older names for some classes, but not for their crops
            crop = _get_crop(class_name)
            matches = {leaf_id for leaf_id in candidates if _get_crop(leaf_id) == crop}
        if len(matches) == 1:
            leaf_ids[str(path)] = matches
    return leaf_ids
