"""Run the inference server on loopback, in a thread of the test process."""

import socket
import threading
from contextlib import contextmanager

import httpx

from tasks.serving.app import create_server


@contextmanager
def run_server(reloader, token=None):
    """Serve the current model of `reloader`, and yield an HTTP client for it."""
    server = create_server(reloader, token)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        # Plain HTTP needs no CA certificates, and loading them takes longer than most tests.
        with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()
