"""Classify the headers of an annotation file."""

import re
from functools import lru_cache
from typing import Literal

from plantmodels.data.labels.names import split_words

Role = Literal["label", "group", "domain", "split"]
PRIMARY_LABEL_HEADERS = {"label", "labels", "class", "classes"}
LABEL_STUDIO_HEADERS = {"choice", "choices"}
ID_HIERARCHY = ("group", "plot", "tree", "plant", "specimen", "sample", "leaf")  # coarse to fine
ROLE_HEADERS: dict[Role, set[str]] = {
    "label": {*PRIMARY_LABEL_HEADERS, *LABEL_STUDIO_HEADERS, "disease", "diagnosis", "category"},
    "group": {*ID_HIERARCHY},
    "domain": {"domain"},
    "split": {"split", "set", "subset"},
}
# Words that mark a revision of the labels, as in `true_label`.
REVISION_WORDS = {"true", "actual", "correct", "corrected", "verified", "final", "new"}
ID_QUALIFIERS = {"id", "no", "nr", "num", "number", "#", "n°", "code", "tag"}
FILE_WORDS = {
    *("path", "file", "filename", "filepath", "fname"),
    *("image", "images", "img", "photo", "picture"),
}
# Words that mark a column of files derived from the images.
DERIVED_FILE_WORDS = {
    *("mask", "masks", "seg", "segmentation", "annotation", "annotations", "label", "labels"),
    *("gt", "truth", "thumbnail", "thumb", "preview", "overlay", "depth", "explanation"),
}
# Words that mark a column which describes the image or the export, and holds no class.
METADATA_WORDS = {
    *("note", "notes", "comment", "comments", "date", "time", "created", "updated"),
    *("annotator", "photographer", "url", "license", "licence", "width", "height", "fold"),
}
ANNOTATOR_WORDS = {"annotator", "rater", "labeler", "labeller", "reviewer", "grader", "expert"}
# Words that identify a person, as in `rater_initials`. `expert_severity` describes the image.
PERSON_QUALIFIERS = {
    *("name", "names", "surname", "initials", "user", "username", "login", "email", "by", "of"),
    *("first", "second", "last", "full", "lead"),
}
BOX_HEADER_PATTERN = re.compile(r"bbox.*|[xy](min|max|center|[12])")


@lru_cache(maxsize=4096)
def split_header(header: str) -> tuple[str, ...]:
    """Return the lower-case words of `header`; `leafId` and `Leaf ID:` give `leaf`, `id`."""
    return tuple(split_words(re.sub(r"(?<=[a-z])(?=[A-Z#])", " ", header).rstrip(":.")))


def get_subject(header: str) -> str:
    """Return `header` without qualifiers, such as `plant` for `Plant No.`."""
    qualifiers = {*ID_QUALIFIERS, "name"}
    subject = "".join(word for word in split_header(header) if word not in qualifiers)
    return subject.removesuffix("id").removesuffix("name")


def get_role(header: str) -> Role | None:
    """Return the role that `header` names, if any."""
    subject = get_subject(header)
    return next((role for role, subjects in ROLE_HEADERS.items() if subject in subjects), None)


def is_revised_label_header(header: str) -> bool:
    """Return whether `header` names revised labels, as `corrected_label` does."""
    first_word, *other_words = split_header(header) or [""]
    return first_word in REVISION_WORDS and get_role(" ".join(other_words)) == "label"


def is_file_header(header: str) -> bool:
    """Return whether `header` means the image, as `image_id` does and `image_width` does not."""
    remainder = get_subject(header)
    for word in sorted(FILE_WORDS, key=len, reverse=True):
        remainder = remainder.replace(word, "")
    return bool(get_subject(header)) and not remainder


def is_derived_file_header(header: str) -> bool:
    """Return whether `header` names files derived from the images, such as masks."""
    return not DERIVED_FILE_WORDS.isdisjoint(split_header(header))


def is_key_header(header: str) -> bool:
    """Return whether `header` is only a qualifier, such as `id` or `Name`."""
    return bool(header) and not get_subject(header)


def is_metadata_header(header: str) -> bool:
    """Return whether `header` names metadata, such as a date or a comment."""
    return not METADATA_WORDS.isdisjoint(split_header(header))


def is_annotator_header(header: str) -> bool:
    """Return whether `header` tells apart the opinions of several people on one image."""
    words = split_header(header)
    subjects = {word for word in words if not word.isdigit()} - ID_QUALIFIERS - PERSON_QUALIFIERS
    return words == ("annotation", "id") or (bool(subjects) and subjects <= ANNOTATOR_WORDS)


def is_box_header(header: str) -> bool:
    """Return whether `header` names a coordinate of a box, as `x_min` does."""
    return bool(BOX_HEADER_PATTERN.fullmatch("".join(split_header(header))))


def is_row_index_header(header: str) -> bool:
    """Return whether pandas, R or a spreadsheet gives `header` to a column of row numbers."""
    return bool(re.fullmatch(r"|unnamed: ?[\d.]+|index|level_0|row|#", header.casefold()))
