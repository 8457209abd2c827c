"""Parse the splits that an export's directory and file names specify."""

import re

from plantmodels.data.labels.directories import parse_split_name

# COCO's `val2017`, and the `obj_valid_data` of CVAT's YOLO export
SPLIT_DIRECTORY_PATTERN = re.compile(r"obj_(\w+)_data|([a-z]+)\d{4}", re.IGNORECASE)
WORD_PATTERN = re.compile("[a-z]+", re.IGNORECASE)


def parse_split_directory(name: str) -> str:
    """Return the split that an export's directory `name` stands for, or an empty string."""
    match = SPLIT_DIRECTORY_PATTERN.fullmatch(name)
    return parse_split_name((match[1] or match[2]) if match else name)


def get_directory_split(path: str) -> str:
    """Return the split of the innermost directory of `path` that names one, or an empty string."""
    return next(filter(None, map(parse_split_directory, reversed(path.split("/")[:-1]))), "")


def parse_file_name_split(file_name: str) -> str:
    """Return `val` for `instances_val2017.json`. Two splits, as in `train_val`, give none."""
    splits = set(map(parse_split_name, WORD_PATTERN.findall(file_name))) - {""}
    return splits.pop() if len(splits) == 1 else ""


def remove_split_names(path: str) -> str:
    """Return one key for paths that differ only in their split, as `train.csv` and `val.csv` do."""
    return WORD_PATTERN.sub(lambda match: "" if parse_split_name(match[0]) else match[0], path)
