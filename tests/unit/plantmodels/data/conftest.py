import shutil

import pytest

from plantmodels.data.synthetic import write_synthetic_dataset
from tests.support.dataset_builder import HEALTHY, POWDER, SPOTS, DatasetBuilder


@pytest.fixture(scope="session")
def create_dataset(tmp_path_factory):
    """A function that returns a `DatasetBuilder` with an empty store."""
    return lambda: DatasetBuilder(tmp_path_factory.mktemp("dataset"))


@pytest.fixture
def dataset(create_dataset):
    return create_dataset()


@pytest.fixture(scope="session")
def shared_image_directory(tmp_path_factory):
    """Four classes of 20 synthetic images. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("shared") / "images"
    write_synthetic_dataset(directory, images_per_class=20, seed=1)
    return directory


@pytest.fixture
def image_directory(shared_image_directory, tmp_path):
    """A copy of `shared_image_directory`."""
    return shutil.copytree(shared_image_directory, tmp_path / "images")


@pytest.fixture
def small_image_directory(shared_image_directory, tmp_path):
    """The first four images of three classes of `shared_image_directory`."""
    directory = tmp_path / "small"
    for label in (HEALTHY, SPOTS, POWDER):
        (directory / label).mkdir(parents=True)
        for path in sorted((shared_image_directory / label).iterdir())[:4]:
            shutil.copy(path, directory / label)
    return directory


@pytest.fixture(scope="session")
def ingested_dataset_template(shared_image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    DatasetBuilder(directory).add_source(shared_image_directory)
    return directory


@pytest.fixture
def ingested_dataset(ingested_dataset_template, tmp_path):
    """A `DatasetBuilder` whose one version has the images of `shared_image_directory`."""
    return DatasetBuilder(shutil.copytree(ingested_dataset_template, tmp_path / "ingested"))
