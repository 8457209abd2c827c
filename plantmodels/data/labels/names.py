"""Normalize class names, and detect likely misspellings and near-matches."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher

SEPARATOR_PATTERN = re.compile(r"(?:[\s_,()]|(?<=\w)[-\u2013.](?=\w))+")
DECIMAL_POINT_PATTERN = re.compile(r"(?<=\d)[.,](?=\d)")
# Words that do not distinguish one class from another
STOP_WORDS = {"leaf", "leaves", "plant", "disease", "images", "photos", "copy"}
MIN_MISSPELLED_WORD_LENGTH = 4
MIN_MISSPELLING_SIMILARITY = 0.75


def split_words(name: str) -> list[str]:
    """Return the case-folded words of `name`, split at spaces, underscores and punctuation."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = re.sub(r"\s[-\u2013]\s", " ", text).rstrip(". ")
    return SEPARATOR_PATTERN.sub(" ", text).split()


def normalize_name(name: str) -> str:
    """Return one key for `Tomato___Early_blight`, `tomato early-blight` and `TomatoEarlyBlight`.

    `1.5`, `1-5` and `15` have three keys.
    """

    def join_words(text: str) -> str:
        # Only a space between two digits is significant.
        return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(split_words(text)))

    parts = DECIMAL_POINT_PATTERN.split(unicodedata.normalize("NFKC", name))
    return ".".join(map(join_words, parts))


def get_canonical_name(name: str, known_names: Iterable[str]) -> str:
    """Return the spelling of `name` in `known_names`, or `name` if it has none there."""
    key = normalize_name(name)
    return next((other for other in sorted(known_names) if normalize_name(other) == key), name)


def is_misspelling(name: str, other: str) -> bool:
    """Return whether `name` is `other` with its words reordered, or with a typo in one word.

    `Potato` is no typo for `Tomato`, since the first letter must match.
    """
    extra_words = _list_unshared_words(name, other)
    missing_words = _list_unshared_words(other, name)
    if len(extra_words) != len(missing_words) or len(extra_words) > 1:
        return False
    if not extra_words:
        return not any(map(str.isdigit, name))  # stage 1-2 is not stage 2-1
    word = extra_words[0]
    other_word = missing_words[0]
    # In Chinese, one character distinguishes early from late blight.
    is_alphabetic = all(
        character.isalpha() and unicodedata.east_asian_width(character) != "W"
        for character in word + other_word
    )
    return (
        is_alphabetic
        and word[0] == other_word[0]  # a prefix distinguishes healthy from unhealthy
        and min(len(word), len(other_word)) >= MIN_MISSPELLED_WORD_LENGTH
        and SequenceMatcher(None, word, other_word).ratio() >= MIN_MISSPELLING_SIMILARITY
    )


def is_similar_name(name: str, other: str) -> bool:
    """Return whether one name misspells the other, or has a subset of its words.

    `Early blight` is thus similar to `Tomato_Early_blight`.
    """
    words = set(split_words(name)) - STOP_WORDS
    other_words = set(split_words(other)) - STOP_WORDS
    if words and other_words and (words <= other_words or other_words <= words):
        return True
    return is_misspelling(name, other)


def _list_unshared_words(name: str, other: str) -> list[str]:
    """Return the distinct words of `name` that `other` lacks."""
    other_words = split_words(other)
    return [word for word in dict.fromkeys(split_words(name)) if word not in other_words]
