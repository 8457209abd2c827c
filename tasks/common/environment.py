"""Environment variables that turn off the libraries' telemetry and keep them on loopback."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

TELEMETRY_OPT_OUT_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
LIBRARY_BEHAVIOR_VARIABLES = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints to standard output at any verbosity
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # the handler reports SIGTERM as a crash
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes Ray build a second environment
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any busy process starves the trials
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # metrics are logged to MLflow instead
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends the sweep, not only its current stage
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # progress reports have no metric
    "TUNE_GLOBAL_CHECKPOINT_S": "31536000",  # a sweep resumes from the flow state, not Tune's
}
# Despite its name, this variable also keeps Ray on 127.0.0.1 on Linux.
SINGLE_NODE_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
MLFLOW_URI_VARIABLES = ("MLFLOW_REGISTRY_URI", "MLFLOW_TRACKING_URI")


def has_external_ray_cluster() -> bool:
    """Return whether `RAY_ADDRESS` names a running cluster."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def set_default_variables() -> None:
    """Set each of this module's variables that the user has not set."""
    defaults = TELEMETRY_OPT_OUT_VARIABLES | LIBRARY_BEHAVIOR_VARIABLES
    if not has_external_ray_cluster():
        defaults |= SINGLE_NODE_VARIABLES
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def move_mlflow_credentials_to_variables() -> None:
    """Move `user:password@` from MLflow's server URIs to its credential variables.

    MLflow quotes its URI in error messages, which reach the logs.
    """
    uris = {name: urlsplit(os.environ.get(name, "")) for name in MLFLOW_URI_VARIABLES}
    server_uris = {name: uri for name, uri in uris.items() if uri.scheme in ("http", "https")}
    if len({uri.netloc for uri in server_uris.values()}) > 1:
        return  # MLflow would send the one pair of credentials to both servers
    for name, uri in server_uris.items():
        if uri.username and uri.password:
            os.environ[name] = remove_url_credentials(uri.geturl())
            os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(uri.username)
            os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(uri.password)


def remove_url_credentials(url: str) -> str:
    """Return `url` without its `user:password@` part."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


@contextmanager
def override_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables` for the duration of the block. A value of None unsets the variable."""
    original_values = {name: os.environ.get(name) for name in variables}
    _update_variables(variables)
    try:
        yield
    finally:
        _update_variables(original_values)


def _update_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
