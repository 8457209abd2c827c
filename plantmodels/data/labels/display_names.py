"""Class names as a grower would write them, and the crops that they name."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from plantmodels.data.labels.names import STOP_WORDS, split_words

CROP_NAMES = (
    *("apple", "banana", "barley", "bean", "bell pepper", "blueberry", "cabbage", "cashew"),
    *("cassava", "cherry", "chili", "chilli", "citrus", "cocoa", "coconut", "coffee", "corn"),
    *("cotton", "cucumber", "eggplant", "grape", "groundnut", "guava", "lemon", "lettuce"),
    *("maize", "mango", "olive", "onion", "orange", "papaya", "peach", "peanut", "pear"),
    *("pepper bell", "pepper", "potato", "raspberry", "rice", "sorghum", "soyabean", "soybean"),
    *("squash", "strawberry", "sugarcane", "sunflower", "sweet potato", "tea", "tomato", "wheat"),
)
CROP_PATTERN = re.compile(rf"({'|'.join(CROP_NAMES)})\b", re.IGNORECASE)
CATCH_ALL_WORDS = {"background", "other", "others", "unknown"}
PLANTVILLAGE_SEPARATOR = "___"  # between a crop, which may be any, and its condition
WORD_BOUNDARY_PATTERN = re.compile(r"[\s_]+|(?<=[a-z])(?=[A-Z][a-z])")


class DisplayName(NamedTuple):
    """How a page shows one class."""

    text: str
    crop: str  # empty unless every diseased class names one


def create_display_names(
    classes: Sequence[str], healthy_classes: Collection[str]
) -> dict[str, DisplayName]:
    """Return the display name of each of `classes`. No two have the same text."""
    parts_by_class = {name: _split_crop(name) for name in classes}
    # One class alone is no evidence of a crop: `orange rust` is a disease of sugarcane.
    has_crops = all(
        crop or not is_disease(name, healthy_classes) for name, (crop, _) in parts_by_class.items()
    )
    display_names = {}
    for name, (crop, condition) in parts_by_class.items():
        if not (has_crops and crop):
            display_names[name] = DisplayName(_capitalize_phrase(_join_words(name)), "")
            continue
        if name in healthy_classes and set(condition.split()) <= STOP_WORDS:
            condition = "healthy"  # PlantDoc's `Tomato leaf`
        text = f"{crop}: {condition}" if condition else crop
        display_names[name] = DisplayName(text, crop)
    text_counts = Counter(text for text, _ in display_names.values())
    return {
        name: DisplayName(text if text and text_counts[text] == 1 else name, crop)
        for name, (text, crop) in display_names.items()
    }


def is_disease(name: str, healthy_classes: Collection[str]) -> bool:
    """Return whether class `name` is neither healthy nor a catch-all such as `background`."""
    return name not in healthy_classes and CATCH_ALL_WORDS.isdisjoint(split_words(name))


def _split_crop(name: str) -> tuple[str, str]:
    """Return the crop that `name` begins with, or "", and the rest without a repeat of it."""
    prefix, separator, suffix = name.partition(PLANTVILLAGE_SEPARATOR)
    text = _join_words(name)
    if separator:
        crop = _join_words(" ".join(reversed(prefix.split(","))))  # `Pepper,_bell`
        condition = _join_words(suffix)
    elif match := CROP_PATTERN.match(text):
        crop = match[0]
        condition = text[match.end() :].lstrip(" ,:-")
    else:
        return "", text
    return crop[:1].upper() + crop[1:], condition.removeprefix(f"{crop} ")


def _join_words(name: str) -> str:
    """Separate the words of `name` by spaces, in lower case except for acronyms."""
    words = filter(None, WORD_BOUNDARY_PATTERN.split(name))
    return " ".join(word.lower() if word[1:].islower() else word for word in words)


def _capitalize_phrase(text: str) -> str:
    """Capitalize `text`, unless it is one word, which may be an abbreviation such as `cmd`."""
    return text[:1].upper() + text[1:] if " " in text else text
