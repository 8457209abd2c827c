"""The `gate` section of params.yaml."""

from dataclasses import dataclass

from plantmodels.common.errors import PlantlabError


@dataclass(frozen=True)
class GateConfig:
    """The largest drops, beyond the margin of error, with which a challenger can be promoted."""

    domain_tolerance: float = 0.01  # in one domain's accuracy
    class_tolerance: float = 0.05  # in one class's F1, within a domain
    earlier_tolerance: float = 0.01  # in the accuracy on the images added before a new batch

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < 1:
                raise PlantlabError(
                    f"{name} must be a fraction from 0 to below 1, got {value}; use 0.01 for one "
                    "percentage point."
                )
