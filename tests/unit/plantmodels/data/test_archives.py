"""Zip and tar files as sources: equivalence with directories, name encodings and limits."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from plantmodels.common.errors import PlantlabError
from plantmodels.data import archives, sources
from plantmodels.data.archives import open_archive_source
from plantmodels.data.decoding.decoder import UnreadableImageError
from plantmodels.data.synthetic import write_synthetic_dataset

LARGE_MEMBER_PATH = "rust/large.jpg"


def create_archive(archive_format, output_directory, root_directory, base_directory="."):
    base_name = output_directory / "archive"
    return Path(shutil.make_archive(base_name, archive_format, root_directory, base_directory))


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    """A few images per class, with a non-ASCII class name and macOS metadata files."""
    directory = tmp_path_factory.mktemp("source") / "images"
    write_synthetic_dataset(directory, images_per_class=2, seed=1)
    (directory / "synthetic_healthy").rename(directory / "здоровый лист")
    for ignored_path in ("__MACOSX/a/1.jpg", "здоровый лист/._1.jpg"):
        (directory / ignored_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / ignored_path).touch()
    return directory


@pytest.fixture(params=["zip", "gztar"])
def compressible_archive(request, tmp_path):
    """An archive of a small file, and of 1 MB of zeros at `LARGE_MEMBER_PATH`."""
    directory = tmp_path / "images"
    (directory / "rust").mkdir(parents=True)
    (directory / "rust/small.jpg").write_bytes(b"small")
    (directory / LARGE_MEMBER_PATH).write_bytes(bytes(10**6))
    return create_archive(request.param, tmp_path, directory)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_archive_and_directory_give_the_same_version(
    source_directory, create_dataset, tmp_path, archive_format
):
    expected_id = create_dataset().add_source(source_directory).manifest.id
    path = create_archive(archive_format, tmp_path, source_directory.parent, "./images")

    with open_archive_source(path, "archive") as source:
        result = create_dataset().add_source(source)

    assert result.manifest.id == expected_id
    assert result.rejected_files == {}


@pytest.mark.parametrize(
    ("names", "encoding", "requested_encoding"),
    [
        (["番茄早疫病的照片/第一张叶片.jpg", "番茄健康叶片的照片/第二张叶片.jpg"], "gbk", None),
        (["Rust ≥50%/a.jpg", "healthy/b.jpg"], "utf-8", None),
        (["Фитофтороз/a.jpg", "Здоровый/b.jpg"], "cp866", None),
        (["Krautfäule/a.jpg", "Dürrflecken/b.jpg"], "cp850", None),
        (["역병/a.jpg", "정상/b.jpg"], "cp949", "cp949"),
    ],
)
def test_zip_names_without_the_utf8_flag_are_decoded(tmp_path, names, encoding, requested_encoding):
    # zipfile would set the flag, so it writes ASCII placeholders of the same byte length.
    encoded_names = [name.encode(encoding) for name in names]
    placeholders = [str(index) * len(name) for index, name in enumerate(encoded_names)]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for placeholder in placeholders:
            archive.writestr(placeholder, "x")
    data = buffer.getvalue()
    for placeholder, encoded_name in zip(placeholders, encoded_names, strict=True):
        data = data.replace(placeholder.encode(), encoded_name)
    path = tmp_path / "a.zip"
    path.write_bytes(data)

    with open_archive_source(path, "a.zip", requested_encoding) as source:
        assert list(source.files) == names


def test_links_and_paths_outside_the_archive_are_rejected(source_directory, dataset, tmp_path):
    image_path = min(source_directory.glob("synthetic*/*"))
    parent_member = "../rust/parent.jpg"
    absolute_member = f"{tmp_path}/rust/absolute.jpg"
    link_member = f"{image_path.parent.name}/link.jpg"
    path = tmp_path / "a.tar"
    with tarfile.open(path, "w") as archive:
        archive.add(source_directory, ".")
        for name in (parent_member, absolute_member):
            info = tarfile.TarInfo(name)
            info.size = image_path.stat().st_size
            archive.addfile(info, io.BytesIO(image_path.read_bytes()))
        link = tarfile.TarInfo(link_member)
        link.type = tarfile.SYMTYPE
        link.linkname = str(image_path)
        archive.addfile(link)

    with open_archive_source(path, "a.tar") as source:
        result = dataset.add_source(source)

    assert result.rejected_files == {
        parent_member: "its path leads out of the archive",
        absolute_member: "its path leads out of the archive",
        link_member: "a link, not a file",
    }
    assert len(result.manifest.records) == 8
    assert not Path(absolute_member).exists()
    assert not list(tmp_path.parent.glob("**/rust/parent.jpg"))


def test_oversized_member_is_rejected_alone(compressible_archive, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10**5)
    with open_archive_source(compressible_archive, "archive") as source:
        assert source.files["rust/small.jpg"]() == b"small"
        with pytest.raises(UnreadableImageError, match="larger than"):
            source.files[LARGE_MEMBER_PATH]()


def test_excessive_expansion_raises(compressible_archive, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
    with (
        pytest.raises(PlantlabError, match="archive expands to over 100 times"),
        open_archive_source(compressible_archive, "archive"),
    ):
        pass


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_truncated_archive_raises(source_directory, tmp_path, archive_format):
    path = create_archive(archive_format, tmp_path, source_directory)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with (
        pytest.raises(PlantlabError, match=r"^archive (is not a .* complete zip|cannot be read)"),
        open_archive_source(path, "archive"),
    ):
        pass
