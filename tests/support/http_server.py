"""Run a standard-library HTTP server in the test process."""

import threading
from contextlib import contextmanager


@contextmanager
def serve_in_thread(server):
    """Yield `server` while a thread serves its requests, and close it afterwards."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
