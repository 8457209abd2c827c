"""The client of `tests.support.fork_server`. It imports little, since every process loads it."""

import os
import sys

RAY_SCRIPT_NAMES = ("setup_worker.py", "default_worker.py")  # the first executes the second
WORKER_SCRIPT_NAMES = (*RAY_SCRIPT_NAMES, "load_check_script.py")
# Each is a script, or a module for -m.
COMMAND_NAMES = (
    "ipykernel_launcher",
    "mlflow",
    "plantlab",
    "prefect.engine",
    "tasks.registry.onnx_export_script",
    "uvicorn",
    "worker.py",  # in infra/
)


def delegate_to_server(socket_path):
    """If this process is a worker or a command, run its script in a fork, and exit as that does."""
    script_names = WORKER_SCRIPT_NAMES
    if "PYTHONPROFILEIMPORTTIME" not in os.environ:  # or a test reads the command's imports
        script_names += COMMAND_NAMES
    module_name = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else None
    script_name = module_name or os.path.basename(sys.argv[0])  # noqa: PTH119
    if script_name not in script_names:
        return
    if script_name in RAY_SCRIPT_NAMES:
        socket_path = f"{os.path.dirname(socket_path)}/ray-socket"  # noqa: PTH120
    import json
    import signal
    import socket

    request = {
        "pid": os.getpid(),
        "argv": sys.argv,
        "module_name": module_name,
        "import_paths": sys.path,
        "directory": os.getcwd(),  # noqa: PTH109
        "environment": dict(os.environ),
    }
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(socket_path)
    socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
    fork_pid = int(connection.recv(32))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _frame: os.kill(fork_pid, number))
    exit_code = int(connection.recv(32) or 1)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)
