"""Run a minimal workspace's data commands and inbox polls in-process, with no subprocess."""

import csv
import zlib
from contextlib import ExitStack

import numpy as np
import typer
from PIL import Image

from plantlab.cli import app
from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.retraining.inbox_ingestion import enqueue_unlabeled_images, ingest_labeled_images
from tasks.retraining.scanner import scan_inbox
from tasks.storage import dvc

COMMAND = typer.main.get_command(app)
MINIMAL_PARAMS = "retrain: {settle: 0}\nsweep: {networks: [ea-hfa]}\n"


def write_images(directory, *paths):
    """Write a small, distinct image at each of `paths`, and return `directory`."""
    for path in paths:
        generator = np.random.default_rng(zlib.crc32(f"{directory.name}/{path}".encode()))
        pixels = generator.integers(256, size=(24, 24, 3), dtype=np.uint8)
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / path)
    return directory


def configure_dvc(root, monkeypatch):
    """Archive versions in the default remote, as under `dvc repro`, with no DVC subprocess."""
    (root / ".dvc").mkdir()
    (root / ".dvc/config").write_text(dvc.DEFAULT_CONFIG)
    (root / ".dvc/.gitignore").write_text("/tmp\n/cache\n")
    monkeypatch.setenv("DVC_STAGE", dvc.DATASET_STAGE)


class WorkspaceDriver:
    """A new workspace at `root`, which becomes the working directory. Commands raise on failure."""

    def __init__(self, root, monkeypatch):
        self.workspace = Workspace.create(root)
        self.root = self.workspace.root
        self.inbox_directory = self.workspace.inbox_directory
        self.set_data_config("{}")
        monkeypatch.chdir(self.root)
        configure_dvc(self.root, monkeypatch)

    def set_data_config(self, data_section):
        """Replace params.yaml, with the YAML text `data_section` as its data section."""
        self.workspace.params_path.write_text(f"{MINIMAL_PARAMS}data: {data_section}\n")

    def run(self, *arguments):
        COMMAND.main(list(map(str, arguments)), standalone_mode=False)

    def add_first_version(self):
        """Add one image of each of two classes, and return their source directory."""
        directory = write_images(self.root.parent / "first", "healthy/0.jpg", "rust/0.jpg")
        self.run("data", "add", directory)
        return directory

    def get_manifest(self):
        return DatasetStore(self.workspace.dataset_directory).load_manifest()

    def get_records(self):
        return self.get_manifest().records

    def get_labels(self):
        return {record.path: record.label for record in self.get_records()}

    def scan_inbox(self, exit_stack):
        settings = load_settings(self.workspace.params_path)
        return scan_inbox(self.workspace, settings, self.get_manifest(), exit_stack)

    def poll_inbox(self):
        """Store the inbox's images as a poll does, without screening or training."""
        with ExitStack() as exit_stack:
            inbox = self.scan_inbox(exit_stack)
            enqueue_unlabeled_images(inbox)
            ingest_labeled_images(inbox)
            inbox.queue.publish(self.get_manifest())
            return inbox

    def read_review_sheet(self):
        sheet_path = max(self.workspace.review_directory.glob("to-label-*.csv"))
        return list(csv.DictReader(sheet_path.read_text("utf-8-sig").splitlines()))
