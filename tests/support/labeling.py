"""A workspace with a review queue, and its review server in a thread of the test process."""

import socket
import threading
from contextlib import contextmanager

from tasks.labeling.app import create_server
from tasks.labeling.decisions import Decision
from tasks.labeling.session import DecisionChange, ReviewSession
from tests.support.workspace_driver import WorkspaceDriver, write_images

TOKEN = "token"


class LabelingDriver(WorkspaceDriver):
    """Has the classes healthy and rust, and `queued_paths` in its inbox and its review queue."""

    def __init__(self, root, monkeypatch, queued_paths=("a.jpg", "b.jpg", "c.jpg")):
        super().__init__(root, monkeypatch)
        self.add_first_version()
        write_images(self.inbox_directory, *queued_paths)
        self.poll_inbox()
        self.restart_session()

    def restart_session(self):
        """Replace the session, as a new process does. Its analyses load no model."""
        self.session = ReviewSession(self.workspace)
        self.session.analysis.request_update = lambda: None

    def list_paths(self, list_name="queue"):
        return sorted(item["path"] for item in self.session.load_state()["items"][list_name])

    def find_hash(self, path):
        snapshot = self.session.snapshot
        images = snapshot.queue.entries | snapshot.records
        return next(sha256 for sha256, image in images.items() if image.path == path)

    def record_decision(self, path, action, *labels, base_label="", expected=None):
        decision = Decision(action, labels, base_label)
        self.session.change_decisions({self.find_hash(path): DecisionChange(expected, decision)})
        return decision

    def get_field_labels(self):
        return {row.path: row.label for row in self.get_records() if row.domain == "field"}


@contextmanager
def run_review_server(session):
    """Serve `session` on loopback, and yield the page's URL."""
    server = create_server(session, TOKEN)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{TOKEN}/"
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
