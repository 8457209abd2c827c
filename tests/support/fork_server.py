"""Start Ray's workers and other subprocesses as forks of a process that has imported torch.

Importing torch, timm and MLflow takes about 8 CPU seconds, and the tests start dozens of processes
that need them. With SOCKET_VARIABLE and `get_startup_path`, such a process becomes a proxy: it
sends its arguments, environment and standard streams to the server, whose fork runs the same
script. Each of the two ends when the other does. Prefect and plantlab are not preloaded. Ray is
preloaded only in a second server process, which serves Ray's workers on RAY_SOCKET_NAME.

Run as a script, this module is the server.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SOCKET_VARIABLE = "PLANTLAB_TEST_FORK_SERVER"
RAY_SOCKET_NAME = "ray-socket"  # in the directory of the main socket
STARTUP_DIRECTORY = Path(__file__).with_name("python_startup")
# A library that initializes CUDA on import would break it in every fork.
IS_SUPPORTED = sys.platform == "linux" and not shutil.which("nvidia-smi")
MAX_REQUEST_BYTES = 2**17
PIDFD_OPEN_SYSCALL = 434
WORKER_MODULES = (
    "pandas",
    "pyarrow.dataset",
    "pyarrow.parquet",
    "scipy.ndimage",
    "scipy.optimize",
    "scipy.stats",
    "timm",
)
RAY_MODULES = ("ray.tune", "ray.tune.search.optuna")
DRIVER_MODULES = (
    "matplotlib.backends.backend_pdf",
    "matplotlib.figure",
    "mlflow.pyfunc",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
)


def start_fork_server(owner_pid, module_names):
    """Start a server that exits with the process `owner_pid`, and return its socket's path.

    This returns once `module_names` are imported, since Ray's start-up has fixed timeouts.
    """
    from plantmodels.common.memory import MALLOC_TUNING_VARIABLES

    socket_path = Path(tempfile.mkdtemp(prefix="fork-server-"), "socket")
    with (
        create_listener(socket_path) as listener,
        create_listener(socket_path.with_name(RAY_SOCKET_NAME)) as ray_listener,
    ):
        descriptors = [listener.fileno(), ray_listener.fileno()]
        arguments = [*map(str, descriptors), str(owner_pid), *module_names]
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, *arguments],
            env=os.environ | MALLOC_TUNING_VARIABLES,  # glibc reads them only at start-up
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
    with process:
        assert process.stdout.readline(), "The fork server did not start; see standard error."
    return str(socket_path)


def create_listener(socket_path):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(socket_path))
    listener.listen()
    return listener


def get_startup_path():
    """Return a PYTHONPATH with which a process imports `python_startup/sitecustomize.py`."""
    return os.pathsep.join(filter(None, [str(STARTUP_DIRECTORY), os.environ.get("PYTHONPATH")]))


def find_fork_pid(proxy):
    """Return the id of the fork that runs the script of the psutil process `proxy`, or None."""
    socket_path = proxy.environ().get(SOCKET_VARIABLE)
    with suppress(FileNotFoundError):
        return socket_path and int(Path(socket_path).with_name(str(proxy.pid)).readlink().name)
    return None


def open_process_descriptor(pid):
    """Like `os.pidfd_open`, which conda-forge's Python lacks."""
    descriptor = ctypes.CDLL(None, use_errno=True).syscall(PIDFD_OPEN_SYSCALL, pid, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"pidfd_open({pid}) failed")
    return descriptor


def serve_requests(listener, owner_descriptor):
    """Fork for each request. This returns only in a fork, with its request and its streams."""
    directory = Path(listener.getsockname()).parent
    forks = {}  # the connection, process id and link of each, by its process descriptor
    while True:
        connections = [connection for connection, _, _ in forks.values()]
        readable, _, _ = select.select([owner_descriptor, listener, *forks, *connections], [], [])
        for descriptor, (connection, pid, link_path) in list(forks.items()):
            if {descriptor, connection, owner_descriptor}.intersection(readable):
                end_fork(connection, pid, link_path)
                os.close(descriptor)
                del forks[descriptor]
        if owner_descriptor in readable:
            shutil.rmtree(directory, ignore_errors=True)  # both server processes remove it
            os._exit(0)
        if listener not in readable:
            continue
        connection, _ = listener.accept()
        message, streams, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
        if not message:  # the proxy was killed before it sent its request
            connection.close()
            continue
        request = json.loads(message)
        pid = os.fork()
        if pid == 0:
            for open_socket in (listener, connection, *connections):
                open_socket.close()
            return request, streams
        for stream in streams:
            os.close(stream)
        link_path = directory / str(request["pid"])
        link_path.symlink_to(f"/proc/{pid}")
        forks[open_process_descriptor(pid)] = (connection, pid, link_path)
        send_number(connection, pid)


def end_fork(connection, pid, link_path):
    """Kill the fork `pid` unless it has exited, and send its exit code to its proxy."""
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    link_path.unlink(missing_ok=True)
    send_number(connection, os.waitstatus_to_exitcode(status))
    connection.close()


def send_number(connection, number):
    with suppress(ConnectionError):  # the proxy was killed
        connection.send(str(number).encode())


def run_script(request, streams):
    """Take the proxy's state, and run its script or module."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    os.setsid()  # Ray kills a worker's whole process group
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    os.chdir(request["directory"])
    for name in os.environ.keys() - request["environment"].keys():
        del os.environ[name]
    os.environ.update(request["environment"])
    sys.argv[:] = request["argv"]
    ray_paths = [path for path in sys.path if path.endswith("thirdparty_files")]  # added on import
    sys.path[:] = ray_paths + request["import_paths"]
    if ray_worker := sys.modules.get("ray._private.worker"):  # it read the GPUs' variable on import
        accelerator_ids = sys.modules["ray._private.utils"].get_visible_accelerator_ids()
        ray_worker.global_worker.original_visible_accelerator_ids = accelerator_ids
    if request["module_name"]:
        runpy.run_module(request["module_name"], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def main(listener_descriptor, ray_listener_descriptor, owner_pid, *module_names):
    if os.fork():  # detach, or the forks of every xdist worker would be descendants of one of them
        os._exit(0)
    owner_descriptor = open_process_descriptor(int(owner_pid))
    gc.disable()
    for module_name in module_names:
        importlib.import_module(module_name)
    listener = socket.socket(fileno=int(listener_descriptor))
    ray_listener = socket.socket(fileno=int(ray_listener_descriptor))
    if os.fork():
        ray_listener.close()
        os.dup2(2, 1)  # so that the pipe closes if the other process fails to import RAY_MODULES
    else:
        listener.close()
        listener = ray_listener
        for module_name in RAY_MODULES:
            importlib.import_module(module_name)
        print("ready", flush=True)
    gc.freeze()  # or each fork's collections would copy the pages of all modules
    gc.enable()
    run_script(*serve_requests(listener, owner_descriptor))


if __name__ == "__main__":
    main(*sys.argv[1:])
