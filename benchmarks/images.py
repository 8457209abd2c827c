"""List and copy the images that a benchmark runs on."""

from pathlib import Path

from plantmodels.data.sources import is_image_path


def list_images(directory: Path) -> list[Path]:
    """Return the sorted non-empty images in the class subdirectories of `directory`."""
    return sorted(
        path for path in directory.glob("*/*") if is_image_path(path.name) and path.stat().st_size
    )


def copy_images(image_paths: list[Path], output_directory: Path) -> Path:
    """Copy each image to its class subdirectory of `output_directory`, and return the latter."""
    for path in image_paths:
        class_directory = output_directory / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / path.name).write_bytes(path.read_bytes())
    return output_directory
