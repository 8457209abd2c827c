"""Recognize names that stand for a missing label.

Only a first version needs this: later, every name that is not a declared class is held.
"""

import re
from collections.abc import Collection

from plantmodels.data.labels.names import normalize_name

# `#REF!`, `#DIV/0!`, `#N/A`, their translations such as `#¡VALOR!`, and LibreOffice's `Err:502`.
SPREADSHEET_ERROR_PATTERN = re.compile(
    r"#[¡¿]?[^\W\d_][\w/. ]*[!?]|#[^\W\da-z][^\sa-z]*|#+|Err:\d+"
)
_ACTION_REGEX = (
    r"(label+(ed|ing)?|sort(ed|ing)?|review(ed)?|annotat(ed?|ions?)|classif(y|ied)|check(ed)?)"
)
# Matched against the result of `normalize_name`, which has no separators.
MISSING_LABEL_PATTERN = re.compile(
    rf"(no|not|notyet|to|tobe|for|needs?|missing|without|awaiting|pending){_ACTION_REGEX}s?"
    r"|.*un(label+ed|sorted|annotated|classified|categori[sz]ed|tagged|assigned|reviewed).*"
    r"|unknown|unidentified|undefined|undetermined|unsure|uncertain|unclear|ambiguous"
    r"|not(sure|known|clear|applicable|available)|(dont|don['\u2019]t|donot)know|idk|noidea"
    r"|(cant|can['\u2019]t|cannot)tell|no(class|category|tag|data|value)s?"
    r"|skip(ped)?|ignored?|exclud(e|ed)|discard(ed)?|reject(s|ed)?|deleted?|trash"
    r"|todo|tb[acd]|pending|review|misc|missing|blank|empty|newfolder|untitled(folder)?"
    r"|none|null|nil|nan|<?n/?a>?"
)
FILE_NOUN_SUFFIX_PATTERN = re.compile(r"(images?|imgs?|photos?|pictures?|files?|data)?\d*$")


def is_placeholder(name: str, all_names: Collection[str] = ()) -> bool:
    """Return whether `name` says that an image has no label.

    `-1` does so beside two or more class indices in `all_names`.
    """
    if name == "-1":
        return sum(other.isdecimal() for other in all_names) > 1
    key = normalize_name(name)
    return bool(
        SPREADSHEET_ERROR_PATTERN.fullmatch(name)
        or name.endswith("?")
        or not name.strip("-\u2013\u2014_. ")
        or MISSING_LABEL_PATTERN.fullmatch(key)
        or MISSING_LABEL_PATTERN.fullmatch(FILE_NOUN_SUFFIX_PATTERN.sub("", key).removesuffix(" "))
    )
