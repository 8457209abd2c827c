"""A SeaweedFS S3 server on loopback, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

WEED_EXECUTABLE = shutil.which("weed", path=f"{sys.prefix}/s3/bin{os.pathsep}{os.environ['PATH']}")
BUCKET = "leaves"
INTERNAL_PORT_OPTIONS = [
    f"{component}.port{suffix}"
    for component in ("master", "volume", "filer")
    for suffix in ("", ".grpc")
]
SERVER_OPTIONS = (
    "-s3",
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=256",
    "-s3.port.iceberg=0",
    "-volume.max=100",
    "-volume.minFreeSpace=0",
)
STARTUP_TIMEOUT_SECONDS = 90


@contextmanager
def run_s3_server():
    """Start a server that has `BUCKET`, point the AWS variables at it, and yield a client."""
    ports = _find_free_ports([*INTERNAL_PORT_OPTIONS, "s3.port", "s3.port.grpc"])
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    port_options = [f"-{name}={port}" for name, port in ports.items()]
    with patch.dict(os.environ, variables), tempfile.TemporaryDirectory() as data_directory:
        server = subprocess.Popen(
            [WEED_EXECUTABLE, "server", f"-dir={data_directory}", *SERVER_OPTIONS, *port_options],
            cwd=data_directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            yield _connect_when_ready(server)
        finally:
            server.kill()
            server.wait()


def _find_free_ports(names):
    """Return a distinct free port for each of `names`."""
    ports = {}
    with ExitStack() as exit_stack:
        for name in names:
            listener = exit_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            ports[name] = listener.getsockname()[1]
    return ports


def _connect_when_ready(server):
    """Return a client once `server` stores objects, which is later than it first responds."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.Session().client("s3", config=Config(retries={"max_attempts": 0}))
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while True:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)
            return client
        except (BotoCoreError, ClientError):
            if time.monotonic() > deadline or server.poll() is not None:
                raise
            time.sleep(0.3)
