import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import validate_empty_directory, write_atomically


def test_interrupted_write_keeps_previous_file_and_no_temporary_file(tmp_path):
    path = tmp_path / "index.json"
    path.write_text("previous")

    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt

    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["output", "output/file"])
def test_file_or_non_empty_directory_is_refused_as_output(tmp_path, name):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/file").touch()
    with pytest.raises(PlantlabError, match=name):
        validate_empty_directory(tmp_path / name)
