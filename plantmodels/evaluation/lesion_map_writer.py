"""Writing lesion maps as PNG files."""

from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from plantmodels.common.output_directory import OutputDirectory
from plantmodels.data.sources import read_file_bytes
from plantmodels.evaluation.lesion_maps import compute_lesion_map

if TYPE_CHECKING:
    from plantmodels.inference.trained_model import TrainedModel


class LesionMapWriter(OutputDirectory):
    """Writes one grayscale PNG per image to `output_directory`, and never overwrites a file."""

    def __init__(self, model: "TrainedModel | None", output_directory: Path) -> None:
        super().__init__(output_directory, suffix=".lesions.png")
        self._model = model

    def write_lesion_map(self, image_path: Path) -> Path:
        """Write the lesion map of the image at `image_path`, and return its path."""
        lesion_map = compute_lesion_map(self._model, read_file_bytes(image_path))
        return self.save_image(Image.fromarray(lesion_map), image_path, compress_level=1)
