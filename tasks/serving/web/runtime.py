"""Fetch ONNX Runtime Web from an npm registry, verify it, and extract what a page needs."""

import base64
import gzip
import hashlib
import io
import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import httpx

from plantmodels.common.errors import PlantlabError
from plantmodels.common.files import write_atomically
from tasks.common.environment import remove_url_credentials
from tasks.storage.s3_artifact_store import get_node_directory

logger = logging.getLogger(__name__)

PACKAGE_NAME = "onnxruntime-web"
PACKAGE_VERSION = "1.31.1"
# The output of `npm view onnxruntime-web@VERSION dist.integrity`
PACKAGE_INTEGRITY = (
    "sha512-"
    "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
)
PACKAGE_SPEC = f"{PACKAGE_NAME}@{PACKAGE_VERSION}"
TARBALL_NAME = f"{PACKAGE_NAME}-{PACKAGE_VERSION}.tgz"
SCRIPT_MEMBER = "package/dist/ort.wasm.bundle.min.mjs"
WASM_MEMBER = "package/dist/ort-wasm-simd-threaded.wasm"
# The npm package has no license file, so those of the same project's Python package are used.
LICENSE_FILENAMES = ("LICENSE", "ThirdPartyNotices.txt")
DEFAULT_REGISTRY_URL = "https://registry.npmjs.org"
REGISTRY_PATTERN = re.compile(r"""(?m)^\s*registry\s*=\s*["']?([^\s"']+)""")
GZIP_LEVEL = 6
NPM_TIMEOUT_SECONDS = 900
READ_TIMEOUT_SECONDS = 60
TARBALL_REMEDY = f"get {TARBALL_NAME} with `npm pack {PACKAGE_SPEC}`, and pass it to --runtime."


class WebRuntime(NamedTuple):
    """The parts of ONNX Runtime Web that an export contains."""

    script: bytes
    compressed_wasm: bytes
    licenses: dict[str, bytes]  # by file name


def load_runtime(tarball_path: Path | None = None) -> WebRuntime:
    """Read the package from `tarball_path`, the cache or the registry, in that order; cache it."""
    cache_path = get_node_directory("npm") / TARBALL_NAME
    tarball = cache_path.read_bytes() if cache_path.exists() else b""
    if tarball_path or compute_integrity(tarball) != PACKAGE_INTEGRITY:
        tarball = _read_tarball(tarball_path) if tarball_path else _download_tarball()
        _verify_tarball(tarball, str(tarball_path or "The npm registry's file"))
        with write_atomically(cache_path) as temporary_path:
            temporary_path.write_bytes(tarball)
    with tarfile.open(fileobj=io.BytesIO(tarball)) as archive:
        contents = {
            member.name: file.read()
            for member in archive
            if member.name in (SCRIPT_MEMBER, WASM_MEMBER) and (file := archive.extractfile(member))
        }
    licenses = {name: (files("onnxruntime") / name).read_bytes() for name in LICENSE_FILENAMES}
    return WebRuntime(contents[SCRIPT_MEMBER], compress_bytes(contents[WASM_MEMBER]), licenses)


def compute_integrity(data: bytes) -> str:
    """Return the Subresource Integrity hash of `data`, as npm and browsers write it."""
    return "sha512-" + base64.b64encode(hashlib.sha512(data).digest()).decode()


def compress_bytes(data: bytes) -> bytes:
    """Return `data` as a gzip stream without a timestamp, so that equal data has an equal hash."""
    return gzip.compress(data, GZIP_LEVEL, mtime=0)


def find_registry_url() -> str:
    """Return the registry that npm's environment variable or the user's `.npmrc` names."""
    variables = {name.lower(): value for name, value in os.environ.items() if value}
    if "npm_config_registry" in variables:
        return variables["npm_config_registry"]
    config_path = Path(variables.get("npm_config_userconfig", Path.home() / ".npmrc"))
    config_text = config_path.read_text(errors="replace") if config_path.is_file() else ""
    urls = REGISTRY_PATTERN.findall(config_text)
    return os.path.expandvars(urls[-1]) if urls else DEFAULT_REGISTRY_URL


def _read_tarball(path: Path) -> bytes:
    if not path.is_file():
        raise PlantlabError(f"{path} is not a file; {TARBALL_REMEDY}")
    return path.read_bytes()


def _verify_tarball(tarball: bytes, source_name: str) -> None:
    integrity = compute_integrity(tarball)
    if integrity != PACKAGE_INTEGRITY:
        raise PlantlabError(
            f"{source_name} is not {PACKAGE_SPEC}: its hash is {integrity}, and "
            f"{PACKAGE_INTEGRITY} is expected; {TARBALL_REMEDY}"
        )


def _download_tarball() -> bytes:
    """Download with npm if it is installed, since it knows the user's logins and certificates."""
    logger.info("Downloading %s, which later exports reuse.", PACKAGE_SPEC)
    npm_path = shutil.which("npm")
    return _download_with_npm(npm_path) if npm_path else _download_with_http(find_registry_url())


def _download_with_npm(npm_path: str) -> bytes:
    with tempfile.TemporaryDirectory() as temporary_directory:
        command = [npm_path, "pack", PACKAGE_SPEC, "--pack-destination", temporary_directory]
        command += ["--ignore-scripts", "--no-update-notifier", "--loglevel=error"]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=NPM_TIMEOUT_SECONDS)
            return Path(temporary_directory, TARBALL_NAME).read_bytes()
        except (subprocess.SubprocessError, FileNotFoundError) as error:
            stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace")
            cause = stderr.strip().partition("\n")[0] or type(error).__name__
            raise PlantlabError(
                f"npm could not download {PACKAGE_SPEC} ({cause}); check the connection and "
                f"`npm config get registry`, or on another machine {TARBALL_REMEDY}"
            ) from error


def _download_with_http(registry_url: str) -> bytes:
    url = f"{registry_url.rstrip('/')}/{PACKAGE_NAME}/-/{TARBALL_NAME}"
    try:
        response = httpx.get(url, follow_redirects=True, timeout=READ_TIMEOUT_SECONDS)
        return response.raise_for_status().content
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # The library's message is omitted, since it has the URL, which may hold a password.
        cause = type(error).__name__
        if isinstance(error, httpx.HTTPStatusError):
            cause = f"HTTP {error.response.status_code}"
        raise PlantlabError(
            f"{remove_url_credentials(url)} cannot be downloaded ({cause}); check the connection "
            f"and NPM_CONFIG_REGISTRY, or on another machine {TARBALL_REMEDY}"
        ) from None
