"""Build web exports without a workspace, and host them as a plain static server does."""

import json
import os
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.serving.web.runtime import WebRuntime, compress_bytes, load_runtime
from tests.support.http_server import serve_in_thread

# The real runtime takes seconds to compile. This one's "graph" is the JSON of constant outputs.
FAKE_RUNTIME_SCRIPT = b"""
export const env = {wasm: {}};
export class Tensor {}
export const InferenceSession = {
    create: async graph => ({run: async () => JSON.parse(new TextDecoder().decode(graph))}),
};
"""
FAKE_RUNTIME = WebRuntime(FAKE_RUNTIME_SCRIPT, compress_bytes(b"wasm"), {})


class _RecordingHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.requested_paths.append(self.path)

    def end_headers(self):
        # Last-Modified has a resolution of a second, in which a test may export twice.
        self.send_header("Cache-Control", "no-store")
        super().end_headers()


@contextmanager
def serve_directory(directory):
    """Yield the URL of `directory`, and the list to which each request's path is appended."""
    handler = partial(_RecordingHandler, directory=directory)
    with serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        server.requested_paths = []
        yield f"http://127.0.0.1:{server.server_port}/", server.requested_paths


def get_runtime(directory_cache):
    """Return ONNX Runtime Web, which a test run downloads once."""
    with patch.dict(os.environ, XDG_CACHE_HOME=str(directory_cache.root / "cache-home")):
        try:
            return load_runtime()
        except PlantlabError as error:
            if "its hash is" in str(error):
                raise
            pytest.skip(f"needs an npm registry: {error}")


def create_metadata(framing="center", **overrides):
    """Return the golden export's `model.json`, with the keys that its format lacks."""
    from tests.support.inference import GOLDEN_DIRECTORY  # imports torch

    metadata = json.loads((GOLDEN_DIRECTORY / "export" / "model.json").read_text())
    metadata["preprocessing"]["framing"] = framing
    return metadata | {"healthy_classes": ["synthetic_healthy"]} | overrides
