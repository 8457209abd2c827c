"""The data commands, with DVC, MLflow and a real S3 server."""

import base64
import csv
import hashlib
import io
import re
import shutil
import uuid
from pathlib import Path

import pytest
from PIL import Image

from tests.support.dataset_harness import DatasetHarness, write_images
from tests.support.s3_server import BUCKET
from tests.support.workspace_harness import WorkspaceHarness

GPS_IFD = 0x8825
GPS_PROCESSING_METHOD = 27
SECRET = "SECRET-LOCATION"


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def s3_workspace(empty_workspace, s3_client, prefix):
    url = f"s3://{BUCKET}/{prefix}"
    empty_workspace.params_path.write_text("data: {}\nsweep: {networks: [ea-hfa]}\n")  # parses fast
    DatasetHarness(empty_workspace.root).run_dvc("remote", "add", "--default", "team", url)
    return empty_workspace


def list_objects(s3_client, prefix):
    pages = s3_client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return {entry["Key"]: entry for page in pages for entry in page.get("Contents", ())}


def test_second_addition_uploads_only_its_own_images(
    s3_workspace, s3_client, prefix, sample_directory, tmp_path
):
    image_paths = sorted(sample_directory.glob("*/*"))
    for name, paths in (("first", image_paths[::4]), ("second", image_paths[1::60])):
        for path in paths:
            (tmp_path / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / name / path.parent.name)
    s3_workspace.run("data", "add", tmp_path / "first")
    first_objects = list_objects(s3_client, prefix)

    s3_workspace.run("data", "add", tmp_path / "second", "--domain", "field")

    objects = list_objects(s3_client, prefix)
    assert first_objects.items() <= objects.items()
    added_bytes = sum(objects[key]["Size"] for key in objects.keys() - first_objects.keys())
    assert added_bytes < 0.25 * sum(entry["Size"] for entry in first_objects.values())


def test_fresh_clone_restores_every_version_after_garbage_collection(s3_workspace, tmp_path):
    source = write_images(tmp_path / "first", seed=0)
    s3_workspace.run("data", "add", source)
    first_rows = s3_workspace.read_table("data", "list")
    s3_workspace.run("data", "add", write_images(tmp_path / "second", seed=1), "--domain", "field")
    healthy_hash = next(row["sha256"] for row in first_rows if row["label"] == "healthy")
    s3_workspace.run("data", "relabel", healthy_hash[:10], "--to", "rust")
    s3_workspace.run("data", "remove", "--class", "healthy")
    versions = s3_workspace.read_table("data", "versions")
    assert [row["photos"] for row in versions] == ["6", "12", "12", "9"]
    original = DatasetHarness(s3_workspace.root)
    original.commit_to_git()
    original.run_dvc("gc", "--workspace", "--cloud", "--force")
    clone = WorkspaceHarness(original.create_clone(tmp_path / "clone").root)
    shutil.rmtree(original.root)

    output_directory = tmp_path / "output"
    clone.run("data", "checkout", versions[0]["version"], output_directory)
    clone.run("data", "checkout", versions[0]["version"][:8])

    for row in first_rows:
        assert (output_directory / row["path"]).read_bytes() == (source / row["path"]).read_bytes()
    manifest_lines = (output_directory / "manifest.csv").read_text().splitlines()
    assert list(csv.DictReader(manifest_lines)) == first_rows
    assert clone.read_table("data", "list") == first_rows
    assert len(clone.read_table("data", "list", "--version", versions[1]["version"])) == 12


def test_images_and_label_file_are_read_from_a_paginated_prefix(
    empty_workspace, s3_client, prefix, tmp_path
):
    def put_object(key, body=b""):
        s3_client.put_object(Bucket=BUCKET, Key=key, Body=body)

    label_lines = ["Photo;Class"]
    expected_hashes = set()
    for index, path in enumerate(sorted(write_images(tmp_path / "images", seed=0).glob("*/*"))):
        name = f"лист {index}+.png"
        put_object(f"{prefix}/z/{name}", path.read_bytes())
        label_lines.append(f"{name};{path.parent.name}")
        expected_hashes.add(hashlib.sha256(path.read_bytes()).hexdigest())
    put_object(f"{prefix}/labels.csv", "\n".join(label_lines).encode())
    for index in range(1000):  # fills the first page of the listing
        put_object(f"{prefix}/.hidden/{index}")
    put_object(f"{prefix}/z/")
    put_object(f"{prefix}-2/z/other.jpg")

    empty_workspace.run("data", "add", f"s3://{BUCKET}/{prefix}", "--labels", "labels.csv")

    assert {row["sha256"] for row in empty_workspace.read_table("data", "list")} == expected_hashes
    assert empty_workspace.read_table("data", "list", "--set-aside") == []


@pytest.mark.usefixtures("s3_client")
def test_missing_bucket_is_one_line_that_names_it(empty_workspace):
    result = empty_workspace.run("data", "add", "s3://absent/x", expect_failure=True)
    (message,) = result.stderr.splitlines()
    assert "s3://absent/x cannot be read" in message


class TestDatasetReport:
    """The report on a dataset with a wrong label, a rotated copy and HTML in its file names."""

    @pytest.fixture(scope="class")
    def source(self, tmp_path_factory, sample_directory):
        source = shutil.copytree(sample_directory, tmp_path_factory.mktemp("report") / "images")
        class_directory = source / "synthetic_brown_spots"
        exif = Image.Exif()
        exif.get_ifd(GPS_IFD)[GPS_PROCESSING_METHOD] = SECRET
        rotated_image = Image.open(min(class_directory.iterdir())).rotate(33)
        rotated_image.save(class_directory / "<script>a.jpg", exif=exif, comment=SECRET)
        min((source / "synthetic_white_powder").iterdir()).rename(class_directory / "wrong.jpg")
        (class_directory / "<img src=x>.jpg").touch()
        return source

    @pytest.fixture(scope="class")
    def workspace(self, workspace_factory, source):
        workspace = workspace_factory.create_empty()
        workspace_factory.install_mlflow_schema(workspace.root)
        workspace.run("data", "add", source, DVC_STAGE="ingest")  # starts no DVC process
        workspace.run("data", "report", DVC_STAGE="ingest")
        return workspace

    @pytest.fixture(scope="class")
    def page(self, workspace):
        return (workspace.root / "data-report.html").read_text()

    def get_section(self, page, section_id):
        section = page.partition(f'id="{section_id}"')[2]
        return re.split('id="(?:labels|copies|set-aside)"', section)[0]

    def test_mislabeled_image_is_listed(self, page, source):
        data = (source / "synthetic_brown_spots/wrong.jpg").read_bytes()
        assert hashlib.sha256(data).hexdigest()[:10] in self.get_section(page, "labels")

    def test_rotated_copy_is_listed_with_its_original(self, page):
        section = self.get_section(page, "copies")
        assert section.count("<figure>") == 2
        assert "&lt;script&gt;a.jpg" in section

    def test_file_names_are_escaped(self, page):
        assert "&lt;img src=x&gt;.jpg" in page
        assert not re.search("<script|<img src=x", page)

    def test_image_metadata_is_removed(self, page):
        thumbnails = [base64.b64decode(text) for text in re.findall('base64,([^"]+)', page)]
        assert thumbnails
        assert SECRET not in page
        for thumbnail in thumbnails:
            assert SECRET.encode() not in thumbnail
            assert not Image.open(io.BytesIO(thumbnail)).getexif()

    def test_report_is_logged_to_mlflow(self, workspace, page, tmp_path):
        (run,) = workspace.search_runs("tags.stage = 'data'")
        assert run.data.metrics["background_accuracy/lab"] < 0.4  # the backgrounds are random
        logged_path = workspace.mlflow_client.download_artifacts(
            run.info.run_id, "data-report.html", str(tmp_path)
        )
        assert Path(logged_path).read_text() == page
