"""Fixtures for all tests. None starts a server or imports a large library until it is requested."""

import gc
import os
import shutil
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

import tasks  # noqa: F401 (disables the libraries' telemetry)
from plantmodels.common.memory import retain_small_blocks
from tests.support import fork_server, in_process_dvc, library_caches, s3_server
from tests.support.directory_cache import DirectoryCache
from tests.support.prefect_server import CONTROLLER_PID_VARIABLE, PrefectServer
from tests.support.workspace_factory import WorkspaceFactory

REPOSITORY_ROOT = Path(__file__).parents[1]
# A developer's own services must never receive a test's runs.
SERVICE_VARIABLE_PREFIXES = (
    "MLFLOW_REGISTRY",
    "MLFLOW_TRACKING",
    "PLANTLAB_WORKSPACE",
    "PREFECT_API",
    "PREFECT_HOME",
    "PREFECT_PROFILE",
    "RAY_ADDRESS",
)
TEST_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "OMP_NUM_THREADS": "1",  # two xdist workers share the cores
    "PREFECT_PROFILES_PATH": os.devnull,  # a profile can name a server too
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
}
SLOWEST_FILE_NAMES = ("test_team", "test_dvc_pipeline")
RAY_PATHS_KEY = pytest.StashKey[set[Path]]()
RAY_EXIT_STACK_KEY = pytest.StashKey[ExitStack]()


def isolate_environment():
    for name in list(os.environ):
        if name.startswith(SERVICE_VARIABLE_PREFIXES):
            del os.environ[name]
    os.environ.update(TEST_VARIABLES)
    if not shutil.which("nvidia-smi"):
        os.environ["TRITON_INTERPRET"] = "1"  # read when torch first imports Triton


def is_xdist_worker(config):
    return hasattr(config, "workerinput")


isolate_environment()
retain_small_blocks()  # as the command's entry point does
gc.set_threshold(50_000)  # the default of 700 makes the libraries' imports and tracing slower
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.stash[RAY_EXIT_STACK_KEY] = ExitStack()
    if not is_xdist_worker(config):
        os.environ[CONTROLLER_PID_VARIABLE] = str(os.getpid())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keep each file on one xdist worker, and all the files that use Ray on the same one."""
    ray_paths = {item.path for item in items if "ray_cluster" in item.fixturenames}
    config.stash[RAY_PATHS_KEY] = ray_paths
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            group_name = "ray" if item.path in ray_paths else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group_name))
    # The longest groups go first, so that the workers end together.
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILE_NAMES)}
    items.sort(
        key=lambda item: (
            item.path not in ray_paths,
            ranks.get(item.path.stem, len(ranks)),
            "end_to_end" not in item.path.parts,
        )
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop `ray_cluster` after the last file that uses it, since it takes CPU time while idle."""
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path not in item.config.stash[RAY_PATHS_KEY]:
            item.config.stash[RAY_EXIT_STACK_KEY].close()


@pytest.fixture(scope="session", autouse=True)
def patch_dvc_process():
    with patch("tasks.storage.dvc._run_command", in_process_dvc.run_command):
        yield


@pytest.fixture
def hide_network_snapshots(monkeypatch):
    """Undo what earlier tests' MLflow models added to `sys.path`: their custom networks' code."""
    paths = [path for path in sys.path if not Path(path, "network-code").exists()]
    monkeypatch.setattr(sys, "path", paths)


@pytest.fixture(scope="session")
def directory_cache(request, tmp_path_factory):
    """Directories that all xdist workers share. PLANTLAB_TEST_CACHE keeps them between runs."""
    if "PLANTLAB_TEST_CACHE" in os.environ:
        return DirectoryCache(Path(os.environ["PLANTLAB_TEST_CACHE"]).resolve())
    run_directory = tmp_path_factory.getbasetemp()
    if is_xdist_worker(request.config):
        run_directory = run_directory.parent
    return DirectoryCache(run_directory / "shared")


@pytest.fixture(scope="session")
def prefect_server(directory_cache):
    return PrefectServer(directory_cache.root / "prefect")


@pytest.fixture(scope="session")
def fork_variables(directory_cache):
    """Variables with which a subprocess skips its slow imports; see `fork_server`."""
    if not fork_server.IS_SUPPORTED:
        return {}
    controller_pid = os.environ[CONTROLLER_PID_VARIABLE]

    def start_server(directory):
        module_names = fork_server.WORKER_MODULES + fork_server.DRIVER_MODULES
        (directory / "socket").symlink_to(
            fork_server.start_fork_server(controller_pid, module_names)
        )

    directory = directory_cache.get_or_build(f"fork-server-{controller_pid}", start_server)
    return {
        "PYTHONPATH": fork_server.get_startup_path(),
        fork_server.SOCKET_VARIABLE: str((directory / "socket").readlink()),
    }


@pytest.fixture(scope="module")
def ray_cluster(pytestconfig, tmp_path_factory, fork_variables):
    """A local Ray cluster with two CPUs, which consecutive files and their flows reuse."""
    from tasks.execution.cluster import connect_to_ray

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 2}')
        for name, value in fork_variables.items():
            monkeypatch.setenv(name, value)
        connection = connect_to_ray(tmp_path_factory.mktemp("ray-home"))
        pytestconfig.stash[RAY_EXIT_STACK_KEY].enter_context(connection)


@pytest.fixture(scope="session")
def workspace_factory(directory_cache, tmp_path_factory, prefect_server):
    library_caches.cache_keypoints()
    library_caches.cache_mlflow_schema_revision()
    return WorkspaceFactory(directory_cache, tmp_path_factory, prefect_server)


@pytest.fixture
def empty_workspace(workspace_factory):
    return workspace_factory.create_empty()


@pytest.fixture
def workspace_with_dataset(workspace_factory):
    return workspace_factory.create_with_dataset()


@pytest.fixture
def workspace_with_champion(workspace_factory):
    return workspace_factory.create_with_champion()


@pytest.fixture
def workspace_with_rejected_model(workspace_factory):
    return workspace_factory.create_with_rejected_model()


@pytest.fixture(scope="session")
def completed_sweep(workspace_factory, fork_variables):
    return workspace_factory.get_sweep_template(fork_variables)


@pytest.fixture(scope="session")
def sample_directory(workspace_factory):
    return workspace_factory.get_sample_directory()


@pytest.fixture(scope="session")
def params_path():
    return REPOSITORY_ROOT / "params.yaml"


@pytest.fixture
def prefect_profile(tmp_path, monkeypatch):
    """A function that writes a Prefect profile into an empty home. Settings are restored after."""
    from prefect import context

    prefect_home = tmp_path / "home" / ".prefect"
    profiles_path = prefect_home / "profiles.toml"

    def write_profile(name="team", active="team", **profile_settings):
        prefect_home.mkdir(parents=True, exist_ok=True)
        lines = [f'active = "{active}"', f"[profiles.{name}]"]
        lines += [f'{key} = "{value}"' for key, value in profile_settings.items()]
        profiles_path.write_text("\n".join(lines))

    monkeypatch.setattr(context, "GLOBAL_SETTINGS_CONTEXT", context.GLOBAL_SETTINGS_CONTEXT)
    variables = {key: value for key, value in os.environ.items() if "PREFECT_API" not in key}
    variables["PREFECT_HOME"] = str(prefect_home)
    variables["PREFECT_PROFILES_PATH"] = str(profiles_path)
    with patch.dict(os.environ, variables, clear=True), chdir(tmp_path):
        yield write_profile


@pytest.fixture(scope="session")
def s3_client():
    """A client of a real S3 server, which the commands under test reach too."""
    if not s3_server.WEED_EXECUTABLE:
        pytest.skip("needs SeaweedFS; run `make s3-server`")
    library_caches.cache_botocore_models()
    with s3_server.run_s3_server() as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, which resolves no host name. Playwright's event loop ends with it."""
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    offline_options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=offline_options)


@pytest.fixture(scope="session")
def real_images_directory():
    default_directory = REPOSITORY_ROOT.parent / "shared" / "data"
    directory = Path(os.environ.get("PLANTLAB_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip("needs the public datasets; set PLANTLAB_TEST_DATA to their directory")
    return directory
