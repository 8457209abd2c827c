from pathlib import Path

import pytest
from PIL import Image

from plantmodels.common.output_directory import OutputDirectory

IMAGE = Image.new("L", (2, 2))


def test_inputs_with_similar_names_share_no_output(tmp_path):
    directory = OutputDirectory(tmp_path, ".map.png")
    names = ["a/leaf.jpg", "b/leaf.jpg", "leaf.png", "leaf-2.jpg", "../leaf.jpg", "🍃" * 63]

    paths = [directory.save_image(IMAGE, Path(name)) for name in names]

    assert sorted(paths) == sorted(tmp_path.iterdir())
    assert all(map(directory.is_output_file, paths))


def test_dangling_symbolic_link_is_not_followed(tmp_path):
    directory = OutputDirectory(tmp_path / "maps", ".map.png")
    (tmp_path / "maps" / "leaf.map.png").symlink_to(tmp_path / "outside.png")

    assert directory.save_image(IMAGE, Path("leaf.jpg")).name == "leaf-2.map.png"
    assert not (tmp_path / "outside.png").exists()


def test_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match="CMYK"):
        OutputDirectory(tmp_path, ".png").save_image(IMAGE.convert("CMYK"), Path("leaf.jpg"))

    assert list(tmp_path.iterdir()) == []
