"""Determine which classes are healthy, from `data.healthy` or from their names."""

import re
from collections.abc import Iterable, Mapping, Sequence

from plantmodels.data.labels.names import STOP_WORDS, normalize_name, split_words
from plantmodels.data.labels.public_datasets import translate_plantdoc_names

HEALTHY_WORDS = {
    *("healthy", "health", "normal", "asymptomatic", "symptomless", "uninfected", "undiseased"),
    *("sano", "sana", "sanos", "sanas", "saludable", "saudavel", "saudável", "sadia", "sadio"),
    *("sain", "saine", "saines", "gesund", "gesunde", "sehat", "健康"),
}
DISEASE_WORDS = {"disease", "diseased", "infected", "infection", "symptom", "symptoms"}
NEGATIONS = {"no", "non", "not", "un", "without", "nao", "não", "nicht", "tidak", "不", "非", "亚"}
# A name with one of these describes a diseased or a mixed class, as `poor health` does.
QUALIFIERS = {"poor", "bad", "low", "ill", "less", "semi", "partly", "partially", "below", "vs"}
# Word boundaries that have no separator: camel case, digits, and Chinese words
WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z])(?=[A-Z])|[\d\W]|(?=健康|[不非亚])|(?<=健康)")
# The words of `tomatohealthy` and `nothealthy`
CONCATENATED_WORD_PATTERN = re.compile(r"((?:un|non|not)?)(healthy)")


def find_healthy_classes(
    classes: Sequence[str],
    configured_names: Iterable[str] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> list[str]:
    """Return the healthy ones of `classes`, in the same order.

    Args:
        configured_names: The value of `data.healthy`. If None, the class names decide.
        aliases: Class names, by an alternative or former name that `configured_names` may use.
    """
    if configured_names is None:
        translations = translate_plantdoc_names(set(classes), set())
        return [name for name in classes if is_healthy_name(translations.get(name, name))]
    matches = {match_class(name, classes, aliases or {}) for name in configured_names}
    return [name for name in classes if name in matches]


def match_class(name: str, classes: Sequence[str], aliases: Mapping[str, str]) -> str | None:
    """Return the one of `classes` that `name` denotes in any spelling, or None."""
    if name in classes:
        return name
    classes_by_key = {normalize_name(class_name): class_name for class_name in classes}
    targets_by_key = {normalize_name(alias): target for alias, target in aliases.items()}
    targets = (
        name,
        targets_by_key.get(normalize_name(name), name),
        translate_plantdoc_names({name}, set(classes)).get(name, name),
    )
    keys = [key for key in map(normalize_name, targets) if key in classes_by_key]
    return classes_by_key[keys[0]] if keys else None


def is_healthy_name(name: str) -> bool:
    """Return whether `name` denotes health, as `Tomato___healthy` and `no disease` do."""
    text = WORD_BOUNDARY_PATTERN.sub(" ", name).casefold()
    words = set(split_words(CONCATENATED_WORD_PATTERN.sub(r" \1 \2 ", text)))
    if words & HEALTHY_WORDS:
        return not words & (NEGATIONS | QUALIFIERS | (DISEASE_WORDS - STOP_WORDS))
    if words & DISEASE_WORDS:
        return bool(words & (NEGATIONS | {"free"}))
    return "fresh" in words and bool(words & {"leaf", "leaves", "plant"})
