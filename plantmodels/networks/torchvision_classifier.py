"""The baselines of the PLTransformer paper that only torchvision provides."""

from torch import Tensor
from torchvision.models import get_model

from plantmodels.common.errors import PlantlabError
from plantmodels.networks.base import Network


class TorchvisionClassifier(Network):
    """A torchvision classifier, which always trains from scratch."""

    def __init__(self, name: str, num_classes: int, image_size: int, pretrained: bool) -> None:
        super().__init__()
        if pretrained:
            raise PlantlabError(f"'{name}' trains only from scratch; set pretrained to false.")
        if image_size < self.min_image_size:
            raise PlantlabError(
                f"'{name}' needs an image_size of {self.min_image_size} or more, not {image_size}."
            )
        self.model = get_model(name, num_classes=num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)
