"""A workspace whose dataset is changed in-process, with real git and DVC."""

import numpy as np
from PIL import Image

from plantmodels.data import edits
from plantmodels.data.config import DataConfig
from plantmodels.data.ingestion import ingest_images
from plantmodels.data.labels.collection import collect_annotations
from plantmodels.data.sources import create_directory_source
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.datasets.transactions import open_dataset_transaction, open_store
from tasks.storage import dvc
from tests.support.in_process_dvc import run_command

CLASSES = ("healthy", "rust", "mildew")
GIT_COMMAND = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
# DVC spends half of each command parsing the full template. These are the keys in dvc.yaml.
MINIMAL_PARAMS = """\
data: {}
preset: default
sweep: {}
train: {}
networks: {}
search: {}
presets: {}
"""


def write_images(directory, seed, count_per_class=2, classes=CLASSES):
    """Write small random images, a directory for each class, and return `directory`."""
    generator = np.random.default_rng(seed)
    for label in classes:
        (directory / label).mkdir(parents=True, exist_ok=True)
        for letter in "abcdefghijklmnop"[:count_per_class]:
            pixels = generator.integers(0, 256, (12, 12, 3), dtype=np.uint8)
            path = directory / label / f"{directory.name}-{label}-{letter}.png"
            Image.fromarray(pixels).resize((48, 48)).save(path)
    return directory


def add_images(pixel_cache, directory):
    """Commit the images in `directory` to the store of `pixel_cache`, and return the manifest."""
    source = create_directory_source(directory)
    config = DataConfig(aliases={path.name: path.name for path in directory.iterdir()})
    annotations = collect_annotations(source, pixel_cache.store.load_manifest(), config)
    return ingest_images(source, annotations, pixel_cache, config.split).manifest


class DatasetHarness:
    """The workspace at `root`.

    A `concurrent_action` runs after this workspace has read the remote, and before it writes.
    """

    def __init__(self, root):
        self.root = root
        self.workspace = Workspace(root)
        self.store = DatasetStore(self.workspace.dataset_directory)
        self.workspace.protect_from_git_clean()

    @classmethod
    def create(cls, root, remote_url=None):
        workspace = Workspace.create(root)
        workspace.params_path.write_text(MINIMAL_PARAMS)
        dvc.initialize_repository(workspace)
        harness = cls(root)
        if remote_url:
            harness.run_dvc("remote", "add", "--default", "team", str(remote_url))
        return harness

    def create_clone(self, root):
        self.run_git("clone", "--quiet", ".", str(root))
        return DatasetHarness(root)

    def run_git(self, *arguments, check=True):
        return self._run_command((*GIT_COMMAND, *arguments), check)

    def run_dvc(self, *arguments, check=True):
        return self._run_command((*dvc.DVC_COMMAND, *arguments), check)

    def commit_to_git(self):
        self.run_git("add", ".")
        self.run_git("commit", "--allow-empty", "--message", "Update the dataset")

    def add_source(self, directory, concurrent_action=lambda: None):
        with open_dataset_transaction(self.workspace) as transaction:
            concurrent_action()
            return add_images(transaction.pixel_cache, directory)

    def edit_dataset(self, edit_manifest, concurrent_action=lambda: None):
        with open_dataset_transaction(self.workspace):
            concurrent_action()
            manifest = edit_manifest(self.store.load_manifest())
            self.store.commit_manifest(manifest, "edit")
        return manifest

    def relabel_image(self, sha256, label, **options):
        aliases = {label: label}
        return self.edit_dataset(
            lambda manifest: edits.relabel_images(manifest, {sha256: label}, aliases), **options
        )

    def list_version_ids(self):
        return [entry["id"] for entry in open_store(self.workspace).read_history()]

    def read_latest(self):
        return open_store(self.workspace).load_manifest()

    def is_pushed(self):
        """Return whether the default remote has every object that `dvc.lock` records."""
        return self.run_dvc("status", "--cloud", "--quiet", "ingest", check=False).returncode == 0

    def assert_versions_are_intact(self, manifests):
        """Assert that each of `manifests` loads, and that all its images match their hashes."""
        store = open_store(self.workspace)
        for expected in manifests:
            actual = store.load_manifest(expected.id)
            assert actual.id == expected.id
            assert len(list(store.read_images(actual.records))) == len(expected.records)

    def _run_command(self, command, check):
        result = run_command(self.root, *command)
        if check:
            assert result.returncode == 0, result.stdout + result.stderr
        return result
