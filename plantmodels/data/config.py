"""The `data` section of `params.yaml`. Field names are its keys."""

import math
from dataclasses import dataclass, field
from typing import Literal

from plantmodels.common.errors import PlantlabError
from plantmodels.data.splitting.overlays import validate_overlay_name

DEFAULT_SOURCE = "photos"


@dataclass(frozen=True)
class SplitConfig:
    """The target fraction of each split, and how new images are assigned."""

    train: float = 0.65
    val: float = 0.10
    gate: float = 0.15
    test: float = 0.10
    seed: int = 0
    supplied: Literal["keep", "ignore"] = "keep"  # what to do with a split that the source has

    def __post_init__(self) -> None:
        fractions = self.fractions.values()
        if not (min(fractions) > 0 and math.isclose(sum(fractions), 1, abs_tol=1e-3)):
            values = ", ".join(f"{split}={value}" for split, value in self.fractions.items())
            raise PlantlabError(
                f"the split fractions ({values}) must each be above 0, and add up to 1."
            )

    @property
    def fractions(self) -> dict[str, float]:
        """The target fraction of each split, by its name."""
        return {"train": self.train, "val": self.val, "gate": self.gate, "test": self.test}


@dataclass(frozen=True)
class DataConfig:
    """Where images come from, and how they are labeled and split."""

    source: str | None = DEFAULT_SOURCE
    labels: str | None = None  # an annotation file with the labels for `source`
    groups: str | None = None  # an annotation file with its leaf ids
    class_folder: Literal["auto", "outer", "inner", "both"] = "auto"  # in nested directories
    classes: tuple[str, ...] = ()  # declared in addition to those of the dataset
    aliases: dict[str, str] = field(default_factory=dict)  # class names, by an alternative name
    healthy: tuple[str, ...] | None = None  # the healthy classes; if None, their names decide
    folder_columns: tuple[str, ...] = ()  # names for the directory levels that are not the class
    drop_columns: tuple[str, ...] = ()  # the columns that are never stored
    domain: str = "lab"
    split: SplitConfig = SplitConfig()
    overlay: str = "none"

    def __post_init__(self) -> None:
        names_by_key = {
            "domain": [self.domain],
            "classes": list(self.classes),
            "healthy": list(self.healthy or ()),
            "aliases": list(self.aliases.values()),
        }
        for key, names in names_by_key.items():
            for name in names:
                if not name.strip():
                    raise PlantlabError(
                        f"{key} has the blank value {name!r}; a domain or a class needs a name."
                    )
        if not all(map(str.strip, self.folder_columns)):
            raise PlantlabError(
                f"folder_columns {list(self.folder_columns)} has a blank name; name each level, "
                "or skip one with '-'."
            )
        if self.overlay != "none":
            validate_overlay_name(self.overlay)
