"""Fill, scan and ingest a workspace's inbox, without a registry or a DVC subprocess."""

from functools import partial

import numpy as np
from PIL import Image

from plantmodels.data.store import DatasetStore
from tasks.common.workspace import Workspace
from tasks.config.loader import load_settings
from tasks.retraining.inbox_ingestion import ingest_labeled_images
from tasks.retraining.scanner import scan_inbox
from tests.support.workspace_driver import MINIMAL_PARAMS, configure_dvc


class InboxHarness:
    """A new workspace that declares the classes rust, mildew and scab."""

    def __init__(self, root, monkeypatch, exit_stack):
        self.workspace = Workspace.create(root)
        self.workspace.params_path.write_text(
            MINIMAL_PARAMS + "data: {classes: [rust, mildew, scab]}\n"
        )
        configure_dvc(root, monkeypatch)
        self.directory = self.workspace.inbox_directory
        self.store = DatasetStore(self.workspace.dataset_directory)
        self.overrides = []
        self.read_paths = []  # of the latest `ingest_images`
        self._exit_stack = exit_stack
        self._generator = np.random.default_rng(0)

    def write_images(self, *paths):
        """Write a new random image at each of `paths`."""
        for path in paths:
            pixels = self._generator.integers(256, size=(48, 48, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(self._create_path(path), "JPEG")

    def write_text(self, path, text):
        self._create_path(path).write_text(text)

    def scan_inbox(self):
        settings = load_settings(self.workspace.params_path, None, self.overrides)
        return scan_inbox(self.workspace, settings, self.store.load_manifest(), self._exit_stack)

    def get_new_labels(self):
        return {image.path: image.label for image in self.scan_inbox().list_labeled_images()}

    def get_unlabeled_paths(self):
        return {image.path for image in self.scan_inbox().list_unlabeled_images()}

    def get_rejection_reasons(self):
        return list(self.scan_inbox().get_unusable_files().values())

    def ingest_images(self):
        """Ingest the labeled images, and return the dataset's labels by path."""
        inbox = self.scan_inbox()
        self.read_paths = []
        for batch in inbox.batches:
            for path, read_file in batch.source.files.items():
                batch.source.files[path] = partial(self._record_read, path, read_file)
        ingest_labeled_images(inbox)
        return {record.path: record.label for record in self.store.load_manifest().records}

    def _record_read(self, path, read_file):
        self.read_paths.append(path)
        return read_file()

    def _create_path(self, path):
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        return self.directory / path
