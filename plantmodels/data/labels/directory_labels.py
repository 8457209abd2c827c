"""Infer which directory level names the classes, for a source that introduces new classes.

A file's `parents` are its parent directories, outermost first, and `depth` is an index into them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.directories import get_parent_directories, validate_class_directories
from plantmodels.data.labels.names import normalize_name
from plantmodels.data.labels.placeholders import is_placeholder
from plantmodels.data.sources import Source, is_image_path


def infer_directory_labels(
    source: Source, class_level: str, declared_names: Iterable[str] = ()
) -> dict[str, str]:
    """Return the class name of each file of `source`, from the directory layout.

    Args:
        source: the files to label. Those in no class directory are left out of the result.
        class_level: the value of `data.class_folder`: "auto", "outer", "inner" or "both".
        declared_names: the classes and aliases that are already declared.

    Raises:
        PlantlabError: if several levels could name the classes and `class_level` does not decide.
    """
    validate_class_directories(source)
    parents_by_path = {path: get_parent_directories(path) for path in source.files}
    image_parents = [parents for path, parents in parents_by_path.items() if is_image_path(path)]
    if class_level == "auto":
        _remove_repeating_directories([parents for parents in image_parents if parents])

    declared_keys = set(map(normalize_name, declared_names))
    depth = 0
    while _is_wrapper_level(image_parents, depth, class_level, declared_keys):
        depth += 1
    varying_depths = _list_varying_depths(image_parents, depth)

    if class_level == "auto":
        is_decided = _get_name_keys(image_parents, depth) <= declared_keys
    else:
        is_decided = class_level != "both" or len(varying_depths) < 2
    if not is_decided:
        ambiguous_parents = _find_ambiguous_parents(image_parents, depth, varying_depths)
        if ambiguous_parents:
            raise PlantlabError(_format_ambiguity_error(source.origin, ambiguous_parents))

    if class_level == "inner":
        return _select_inner_directories(
            {path: parents[depth:] for path, parents in parents_by_path.items()}
        )
    class_depths = [depth]
    if class_level == "both":
        class_depths += varying_depths or [depth + 1]
    return {
        path: " ".join(parents[index] for index in class_depths if index < len(parents))
        for path, parents in parents_by_path.items()
        if len(parents) > depth
    }


def _get_name_keys(image_parents: list[list[str]], depth: int) -> set[str]:
    """Return the normalized directory names at `depth`."""
    names = {parents[depth] for parents in image_parents if len(parents) > depth}
    return set(map(normalize_name, names))


def _is_mostly_deeper(image_parents: list[list[str]], depth: int) -> bool:
    """Return whether most images have another directory below `depth`."""
    return 2 * sum(len(parents) > depth + 1 for parents in image_parents) > len(image_parents)


def _is_wrapper_level(
    image_parents: list[list[str]], depth: int, class_level: str, declared_keys: set[str]
) -> bool:
    """Return whether `depth` has one directory that only contains the classes, as `export/`."""
    keys = _get_name_keys(image_parents, depth)
    if len(keys) > 1 or keys <= declared_keys or not _is_mostly_deeper(image_parents, depth):
        return False
    if _is_mostly_deeper(image_parents, depth + 1):
        return True
    if _get_name_keys(image_parents, depth + 1) & declared_keys:
        return True
    # A batch may have a single outer directory that the user has configured to be the class.
    is_class_level = class_level == "both" or (class_level == "outer" and declared_keys)
    return not is_class_level


def _list_varying_depths(image_parents: list[list[str]], outer_depth: int) -> list[int]:
    """Return the depths below `outer_depth` that most images reach and that have several names."""
    varying_depths = []
    depth = outer_depth
    while _is_mostly_deeper(image_parents, depth):
        depth += 1
        if len(_get_name_keys(image_parents, depth)) > 1:
            varying_depths.append(depth)
    return varying_depths


def _find_ambiguous_parents(
    image_parents: list[list[str]], depth: int, varying_depths: list[int]
) -> list[str] | None:
    """Return one image's parents from `depth` on, if more than one of them could be its class."""
    relative_parents = [parents[depth:] for parents in image_parents if len(parents) > depth]
    if varying_depths:
        innermost_index = varying_depths[-1] - depth
        return next(parents for parents in relative_parents if len(parents) > innermost_index)
    # A directory with images only in subdirectories, beside ones that contain images directly:
    # in `Nakuru/scab` beside `rust`, either name could be the class.
    flat_names = {
        parents[0]
        for parents in relative_parents
        if normalize_name(parents[0]) == normalize_name(parents[-1])
    }
    if flat_names:
        for parents in relative_parents:
            if parents[0] not in flat_names and not is_placeholder(parents[0]):
                return parents
    return None


def _format_ambiguity_error(origin: str, parents: list[str]) -> str:
    both_clause = f", or both for '{' '.join(parents)}'" if len(parents) == 2 else ""
    return (
        f"In {origin}, either directory of '{'/'.join(parents)}' could be the class; in "
        "params.yaml, list the classes under data.classes, or set data.class_folder: outer for "
        f"'{parents[0]}', inner for '{parents[-1]}'{both_clause}."
    )


def _select_inner_directories(parents_by_path: dict[str, list[str]]) -> dict[str, str]:
    """Select for each file the first directory that contains most of its images directly.

    A few stray images thus make no class of a season, nor `rust/close-ups` one of `close-ups`.
    """
    image_parents = [
        parents for path, parents in parents_by_path.items() if parents and is_image_path(path)
    ]
    direct_counts = Counter(parents[-1] for parents in image_parents)
    total_counts = Counter(name for parents in image_parents for name in set(parents))
    classes = {name for name in total_counts if 2 * direct_counts[name] >= total_counts[name]}
    labels = {}
    for path, parents in parents_by_path.items():
        matches = [name for name in parents if name in classes]
        if matches:
            labels[path] = matches[0]
    return labels


def _remove_repeating_directories(image_parents: list[list[str]]) -> None:
    """Remove, in place, a sibling of the class directories that contains the same classes again.

    Beside `rust` and `scab`, `extra/rust` and `extra/scab` become `rust` and `scab`.
    """
    min_length = min(map(len, image_parents), default=0)
    class_depth = min_length - 1
    shallow_names = {parents[-1] for parents in image_parents if len(parents) == min_length}
    class_keys = set(map(normalize_name, shallow_names))
    deeper_parents = [parents for parents in image_parents if len(parents) > min_length]

    inner_names_by_directory = defaultdict(set)
    for parents in deeper_parents:
        inner_names_by_directory[parents[class_depth]].add(parents[-1])
    repeating_directories = set()
    for directory, inner_names in inner_names_by_directory.items():
        repeated_count = len(class_keys.intersection(map(normalize_name, inner_names)))
        if normalize_name(directory) not in class_keys and 2 * repeated_count > len(inner_names):
            repeating_directories.add(directory)

    for parents in deeper_parents:
        if parents[class_depth] in repeating_directories:
            del parents[class_depth:-1]
