"""Assemble the files of a web export in memory."""

import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from tasks.serving.page.rendering import render_page
from tasks.serving.web.runtime import WebRuntime, compress_bytes, compute_integrity
from tasks.serving.web.settings import create_web_settings

# An interrupted download resumes at a chunk, and no file exceeds a host's size limit.
CHUNK_BYTES = 2**20


class StaticSite(NamedTuple):
    """The content of a web export."""

    files: dict[str, bytes]  # by relative POSIX path, each after the files that it names
    download_bytes: int  # of the files that a browser fetches


def create_site(onnx_path: Path, metadata: Mapping[str, Any], runtime: WebRuntime) -> StaticSite:
    """Return the site that runs the graph at `onnx_path`, whose `model.json` is `metadata`."""
    model_chunks = _split_into_chunks("model", compress_bytes(onnx_path.read_bytes()))
    runtime_chunks = _split_into_chunks("runtime", runtime.compressed_wasm)
    chunk_paths = {"model_chunks": list(model_chunks), "runtime_chunks": list(runtime_chunks)}
    source_directory = files(__package__)
    scripts = {
        f"scripts/{path.name}": path.read_bytes()
        for path in (source_directory / "scripts").iterdir()
        if path.name.endswith(".js")
    }
    downloads = {
        **model_chunks,
        **runtime_chunks,
        "runtime/onnxruntime-web.js": runtime.script,  # some hosts know no media type for .mjs
        **dict(sorted(scripts.items())),
        "icon.svg": (source_directory / "icon.svg").read_bytes(),
        "manifest.json": _encode_json(_create_app_manifest(metadata["name"])),
        "model.json": _encode_json(
            {**metadata, "web": create_web_settings(metadata) | chunk_paths}
        ),
        "index.html": render_page("web/index.html").encode(),
    }
    cached_files = [
        {"path": path, "size": len(data), "integrity": compute_integrity(data)}
        for path, data in downloads.items()
    ]
    service_worker = render_page("web/service-worker.js", files=cached_files)
    downloads["service-worker.js"] = service_worker.encode()
    licenses = {f"runtime/{name}": text for name, text in runtime.licenses.items()}
    return StaticSite(licenses | downloads, sum(map(len, downloads.values())))


def _split_into_chunks(directory_name: str, data: bytes) -> dict[str, bytes]:
    """Return the chunks of `data` by path.

    Each is named by its hash, so that no cache can pair one export's classes with another's
    weights. Some hosts would decode a file with the suffix `.gz`.
    """
    chunks = (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))
    return {
        f"{directory_name}/{index:03}-{hashlib.sha256(chunk).hexdigest()[:16]}.bin": chunk
        for index, chunk in enumerate(chunks)
    }


def _create_app_manifest(name: str) -> dict[str, object]:
    """Return the web app manifest, with which a phone adds the page to its home screen."""
    return {
        "name": name,
        "start_url": "index.html",
        "display": "standalone",
        "icons": [{"src": "icon.svg", "sizes": "any", "type": "image/svg+xml"}],
    }


def _encode_json(values: object) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()
