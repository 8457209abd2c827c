"""Writing one output image for each input file, without overwriting anything."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL import Image

MAX_STEM_LENGTH = 55  # characters of up to four bytes each, within a file name's 255 bytes


class OutputDirectory:
    """Names each output after its input: `<stem><suffix>`, then `<stem>-2<suffix>`, and so on."""

    def __init__(self, path: Path, suffix: str) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._resolved_path = path.resolve()
        self._suffix = suffix
        self._last_number_by_stem: Counter[str] = Counter()

    def is_output_file(self, path: Path) -> bool:
        """Return whether `path` is such an output. An input directory may contain this one."""
        return path.name.endswith(self._suffix) and path.parent.resolve() == self._resolved_path

    def save_image(self, image: "Image.Image", input_path: Path, **save_options: Any) -> Path:
        """Write `image` to a new file in the format of the suffix, and return its path."""
        output_path = self._create_file(input_path.stem[:MAX_STEM_LENGTH])
        try:
            image.save(output_path, **save_options)
        except BaseException:
            output_path.unlink(missing_ok=True)
            raise
        return output_path

    def _create_file(self, stem: str) -> Path:
        """Create an empty file exclusively, which no existing file or symbolic link satisfies."""
        while True:
            self._last_number_by_stem[stem] += 1
            number = self._last_number_by_stem[stem]
            unique_stem = stem if number == 1 else f"{stem}-{number}"
            path = self._path / f"{unique_stem}{self._suffix}"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            return path
