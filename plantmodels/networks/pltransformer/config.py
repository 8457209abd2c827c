"""The hyperparameters of PLTransformer."""

from dataclasses import dataclass
from typing import ClassVar

from plantmodels.common.errors import PlantlabError
from plantmodels.common.validation import validate_minimum

STAGE_COUNT = 4
PAPER_HEAD_COUNT = 3


@dataclass(frozen=True)
class PLTransformerConfig:
    """The defaults are the paper's. The field names are keys of `params.yaml`."""

    TUNED_IN_PAPER: ClassVar = ("dilations",)

    width: int = 72
    depths: tuple[int, ...] = (2, 4, 4, 2)
    dilations: tuple[int, ...] = (1, 2, 3)
    mlp_ratio: float = 4.0
    mrc: bool = True
    channel_attention: bool = True
    attention_dropout: float = 0.0  # inside MDCA, §3.2
    head_dropout: float = 0.5  # before the classifier, §4.1.1

    def __post_init__(self) -> None:
        for name in ("depths", "dilations"):
            values = list(getattr(self, name))
            if not values or min(values) < 1:
                raise PlantlabError(f"{name} must be whole numbers of 1 or more, not {values}.")
        if len(self.depths) != STAGE_COUNT:
            raise PlantlabError(
                f"depths must have {STAGE_COUNT} numbers, one per stage, not {list(self.depths)}."
            )
        if self.width <= 0 or self.width % self.head_count != 0:
            raise PlantlabError(
                f"dilations {list(self.dilations)} need {self.head_count} heads, "
                f"so width must be a multiple of {self.head_count}, not {self.width}."
            )
        validate_minimum("mlp_ratio", self.mlp_ratio, 1)
        for name in ("attention_dropout", "head_dropout"):
            rate = getattr(self, name)
            if not 0 <= rate < 1:
                raise PlantlabError(f"{name} must be at least 0 and below 1, not {rate}.")

    @property
    def head_count(self) -> int:
        """The attention heads in stage 1, divisible among `dilations`. Each stage doubles them."""
        dilation_count = len(self.dilations)
        return PAPER_HEAD_COUNT if PAPER_HEAD_COUNT % dilation_count == 0 else dilation_count
