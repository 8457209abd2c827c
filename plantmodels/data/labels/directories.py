"""Read the split, and the candidate classes, that a file's parent directories name.

`class_level` is the value of `data.class_folder`: "auto", "outer", "inner" or "both".
"""

import re
from collections.abc import Iterable
from functools import cache
from itertools import combinations

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.headers import get_role
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.public_datasets import is_plantdoc_healthy
from plantmodels.data.sources import Source, is_image_path

SPLIT_PRECEDENCE = ("", "train", "val", "test")  # ascending
SPLIT_NAME_PATTERN = re.compile(
    r"(?:(?P<train>train(ing)?)|(?P<val>val(id(ation)?)?|eval(uation)?|dev)"
    r"|(?P<test>test(ing)?|h[eo]ld[ _-]?out))([ _-]?(set|data|images|split))?",
    re.IGNORECASE,
)
COLUMN_DIRECTORY_PATTERN = re.compile(r"([^\W\d][\w -]*)=([^=]*[^=\s][^=]*)")


def parse_split_name(name: str) -> str:
    """Return `train`, `val` or `test` for a name such as `Validation set`; otherwise empty."""
    match = SPLIT_NAME_PATTERN.fullmatch(name.removeprefix("split="))
    if not match:
        return ""
    return next(split for split in ("train", "val", "test") if match[split])


def parse_column_directory(name: str) -> tuple[str, str] | None:
    """Return the column and the value in a name such as `farm=hill`. `class=rust` is none."""
    match = COLUMN_DIRECTORY_PATTERN.fullmatch(name)
    return (match[1], match[2]) if match and get_role(match[1]) not in ("label", "split") else None


def infer_directory_splits(source: Source, is_first_version: bool) -> dict[str, str]:
    """Return each file's split, by the innermost directory that names one; empty if none does.

    The source's name counts as the outermost directory. If `val` or `test` is the only split of a
    first version, it is taken for an arbitrary name and the result is empty.
    """
    source_name = source.origin.rpartition("/")[2].partition(".")[0]

    def get_innermost_split(path: str) -> str:
        directories = [source_name, *path.split("/")[:-1]]
        return next(filter(None, map(parse_split_name, reversed(directories))), "")

    splits = {path: get_innermost_split(path) for path in source.files}
    image_splits = {split for path, split in splits.items() if split and is_image_path(path)}
    if is_first_version and image_splits in ({"val"}, {"test"}):
        return {}
    return splits


def get_parent_directories(path: str) -> list[str]:
    """Return the directories of `path` that could name its class, outermost first.

    Split directories such as `train` are left out, and so are columns such as `farm=hill`, unless
    the path has no other directory.
    """
    return list(_split_directory(path.rpartition("/")[0]))


def list_class_candidates(
    paths: Iterable[str], class_level: str, declared_names: Iterable[str]
) -> dict[str, tuple[str, ...]]:
    """Return the names that could be each file's class, in the order that `class_level` prefers.

    Files that are in no directory are left out.
    """
    declared_keys = set(map(normalize_name, declared_names))

    @cache
    def list_names(directories: tuple[str, ...]) -> tuple[str, ...]:
        # PlantDoc's `Tomato leaf` means healthy, but above another directory it is the crop.
        names = [
            name
            for name in directories[:-1]
            if normalize_name(name) in declared_keys or not is_plantdoc_healthy(name)
        ]
        names.append(directories[-1])
        if class_level == "outer":
            return tuple(names)
        if class_level == "both":
            names.extend(map(" ".join, combinations(directories, 2)))
        return tuple(reversed(names))

    parents_by_path = {path: tuple(get_parent_directories(path)) for path in paths}
    return {path: list_names(parents) for path, parents in parents_by_path.items() if parents}


def validate_class_directories(source: Source) -> None:
    """Raise `PlantlabError` unless some image of `source` is in a directory."""
    if not any(get_parent_directories(path) for path in source.files if is_image_path(path)):
        raise PlantlabError(
            f"The images in {source.origin} have no class; put them in one subdirectory per "
            "class, or pass an annotation file to `plantlab data add --labels`."
        )


@cache
def _split_directory(directory: str) -> tuple[str, ...]:
    parts = [
        part for part in directory.split("/") if not parse_split_name(part) and part.strip(". ")
    ]
    return tuple([part for part in parts if not parse_column_directory(part)] or parts[-1:])
