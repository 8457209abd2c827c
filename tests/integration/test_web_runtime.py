"""Fetching ONNX Runtime Web, with a small package in place of it on a local registry."""

import gzip
import os
import tarfile

import pytest

from plantmodels.common.errors import PlantlabError
from tasks.serving.web import runtime
from tests.support.web_export import serve_directory


@pytest.fixture(autouse=True)
def tarball_path(tmp_path, monkeypatch):
    """The pinned package, in a registry's layout, on a machine without npm or its settings."""
    path = tmp_path / "registry" / runtime.PACKAGE_NAME / "-" / runtime.TARBALL_NAME
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as archive:
        for name in (runtime.SCRIPT_MEMBER, runtime.WASM_MEMBER):
            (tmp_path / "member").write_text(name)
            archive.add(tmp_path / "member", name)
    monkeypatch.setattr(runtime, "PACKAGE_INTEGRITY", runtime.compute_integrity(path.read_bytes()))
    for name in list(os.environ):
        if name.lower().startswith("npm_config_"):
            monkeypatch.delenv(name)
    for name in ("HOME", "PATH", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    return path


@pytest.fixture(autouse=True)
def requested_paths(tarball_path, tmp_path):
    with serve_directory(tmp_path) as (url, requested_paths):
        registry_url = url.replace("//", "//user:secret@") + "registry/"
        (tmp_path / ".npmrc").write_text(f"; registry=unused\nregistry = {registry_url}\n")
        yield requested_paths


def test_package_is_downloaded_once(requested_paths):
    loaded = runtime.load_runtime()

    assert loaded.script.decode() == runtime.SCRIPT_MEMBER
    assert gzip.decompress(loaded.compressed_wasm).decode() == runtime.WASM_MEMBER
    assert runtime.load_runtime() == loaded
    assert len(requested_paths) == 1


def test_damaged_cache_is_downloaded_again(tmp_path):
    expected = runtime.load_runtime()
    (tmp_path / "plantlab" / "npm" / runtime.TARBALL_NAME).write_bytes(b"damaged")
    assert runtime.load_runtime() == expected


def test_given_tarball_needs_no_registry_then_or_later(tarball_path, requested_paths):
    assert runtime.load_runtime(tarball_path) == runtime.load_runtime()
    assert requested_paths == []


def test_package_with_another_hash_is_refused(tarball_path, tmp_path):
    tarball_path.write_bytes(b"another package")
    for path in (tarball_path, None):
        with pytest.raises(PlantlabError, match=f"is not {runtime.PACKAGE_SPEC}"):
            runtime.load_runtime(path)
    assert list((tmp_path / "plantlab" / "npm").iterdir()) == []


def test_failed_download_names_the_remedy_and_no_password(tarball_path):
    tarball_path.unlink()
    with pytest.raises(PlantlabError, match=r"HTTP 404.*--runtime") as error:
        runtime.load_runtime()
    assert "secret" not in str(error.value)


def test_npm_failure_is_reported(tmp_path):
    (tmp_path / "npm").write_text("#!/bin/sh\necho 'npm error code E401' >&2\nexit 1\n")
    (tmp_path / "npm").chmod(0o755)
    with pytest.raises(PlantlabError, match=r"E401.*--runtime"):
        runtime.load_runtime()


def test_variable_overrides_npmrc_which_overrides_the_default(tmp_path, monkeypatch):
    assert runtime.find_registry_url().endswith("/registry/")
    with monkeypatch.context() as context:
        context.setenv("NPM_CONFIG_REGISTRY", "https://mirror.test")
        assert runtime.find_registry_url() == "https://mirror.test"
    (tmp_path / ".npmrc").unlink()
    assert runtime.find_registry_url() == runtime.DEFAULT_REGISTRY_URL
