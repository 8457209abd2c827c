"""HTTP health checks of servers on loopback."""

from http.client import HTTPConnection, HTTPException

from tasks.services.endpoints import LOOPBACK_HOST

STARTUP_TIMEOUT_SECONDS = 240
PREFECT_HEALTH_PATH = "/api/health"
MLFLOW_HEALTH_PATH = "/health"


def is_server_healthy(port: int, path: str, timeout_seconds: float = 5) -> bool:
    """Return whether a GET request for `path` on `port` succeeds within `timeout_seconds`."""
    connection = HTTPConnection(LOOPBACK_HOST, port, timeout=timeout_seconds)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
