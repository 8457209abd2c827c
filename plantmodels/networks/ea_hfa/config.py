"""The hyperparameters of EA-HFA."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from plantmodels.common.errors import PlantlabError
from plantmodels.common.identity import add_field
from plantmodels.common.validation import validate_minimum, validate_positive, validate_range

LEVEL_COUNT = 4
REFERENCE_IMAGE_SIZE = 224  # `k` is stated for this size, and scales with the image's area
# The settings that act on the head of a frozen transformer, and leave its features unchanged.
HEAD_KEYS = frozenset(
    {"width", "k", "alpha", "beta", "t_start", "t_end", "t_shape", "pixel_loss", "local_scores"}
    | {"pan", "alignment", "selection", "position_embedding", "classifier"}
    | {"lr", "final_lr_scale", "warmup", "weight_decay", "label_smoothing", "batch_size"}
)


@dataclass(frozen=True)
class EAHFAConfig:
    """The defaults are the paper's. The field names are keys of `params.yaml`."""

    TUNED_IN_PAPER: ClassVar = ("k", "alpha", "t_start", "t_end", "t_shape")

    backbone: str = "resnet50.tv_in1k"
    pretrained: bool = True
    width: int = 512
    k: tuple[int, ...] = (256, 128, 64, 32)  # points selected at each level, shallow to deep
    alpha: float = 0.4  # weight of the alignment loss, Eq. 14
    beta: float = 1.0  # sharpness of the soft mask, Eq. 7
    t_start: float = 10.0  # the temperature schedule of Eq. 10-12
    t_end: float = 1.0
    t_shape: Literal["linear", "cosine", "exponential"] = "linear"
    pixel_loss: float = 0.5  # weight of the pixel classifiers' cross-entropy; 0 is Eq. 14 exactly
    local_scores: bool = False  # they read each level before PAN, and their peak logits count too
    pan: bool = True
    alignment: bool = True
    selection: Literal["low-entropy", "mean-entropy", "none"] = "low-entropy"
    position_embedding: bool = True
    classifier: Literal["graph", "linear"] = "graph"
    # A frozen vision transformer beside `backbone`: a timm name, `none`, or `auto`, which a flow
    # replaces by one of those and which otherwise means `none`.
    transformer: str = add_field("none")
    backbone_size: int | None = add_field(None)  # beside a transformer; by default `image_size`
    # How many of the transformer's last blocks are also fine-tuned, as a copy. By default none,
    # unless `transformer: auto` sets it.
    tuned_blocks: int | None = add_field(None)

    def __post_init__(self) -> None:
        if len(self.k) != LEVEL_COUNT or min(self.k) < 1:
            raise PlantlabError(
                f"K must be {LEVEL_COUNT} whole numbers of 1 or more, one per level, "
                f"not {list(self.k)}."
            )
        if self.width <= 0 or self.width % 4 != 0:
            raise PlantlabError(f"width must be a positive multiple of 4, not {self.width}.")
        for name in ("alpha", "pixel_loss"):
            validate_minimum(name, getattr(self, name), 0)
        for name in ("beta", "t_start", "t_end"):
            validate_positive(name, getattr(self, name))
        if self.backbone_size is not None:
            validate_range("backbone_size", self.backbone_size, 32, 1024)
        if self.tuned_blocks is not None:
            validate_minimum("tuned_blocks", self.tuned_blocks, 0)

    @property
    def has_transformer(self) -> bool:
        """Whether `transformer` names a model."""
        return self.transformer not in ("none", "auto")

    @property
    def uses_score_maps(self) -> bool:
        """Whether the network needs pixel classifiers, for alignment or for point selection."""
        return self.alignment or self.selection != "none"

    def compute_point_counts(self, strides: list[int], grid_sizes: list[int]) -> list[int]:
        """Return `k`, which is stated for levels with these `strides`, scaled to `grid_sizes`."""
        point_counts = []
        levels = zip(self.k, strides, grid_sizes, strict=True)
        for level, (k, stride, grid_size) in enumerate(levels, start=1):
            position_count = (REFERENCE_IMAGE_SIZE // stride) ** 2
            if k > position_count:
                raise PlantlabError(
                    f"K = {list(self.k)} is impossible: level {level} has only {position_count} "
                    f"positions at {REFERENCE_IMAGE_SIZE} px, so its K must be {position_count} "
                    "or less."
                )
            scaled_k = round(k / position_count * grid_size**2)
            point_counts.append(max(1, scaled_k))
        return point_counts
