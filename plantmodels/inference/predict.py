"""An import path that is stored in older model versions; see `plantmodels.inference.model`."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

from plantmodels.inference.streaming import classify_images
from plantmodels.inference.trained_model import TrainedModel


def predict(
    model: TrainedModel, images: Iterable[bytes], read: Callable[[bytes], bytes]
) -> Iterator[tuple[bytes, SimpleNamespace]]:
    """Yield each image with an object whose `vars()` are the pyfunc model's output columns."""
    for image, result in classify_images(model, images, read):
        yield image, SimpleNamespace(**result.to_dict())
