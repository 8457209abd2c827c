"""A loopback HTTP server for git repositories, which records the size of each response."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.http_server import serve_in_thread

GIT_IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")


class GitServer(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _GitHandler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.response_sizes = []


class _GitHandler(BaseHTTPRequestHandler):
    def run_backend(self):
        path, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = subprocess.run(
            ["git", "http-backend"],
            input=request_body,
            env=os.environ | variables,
            capture_output=True,
        ).stdout
        self.server.response_sizes.append(len(response))
        status = 404 if b"Status: 404" in response else 200
        self.wfile.write(b"HTTP/1.0 %d X\r\n" % status)
        self.wfile.write(response)

    do_GET = do_POST = run_backend


def create_repository(directory):
    """Commit the files in `directory` to a new repository that allows partial clones."""
    for arguments in (
        ["init"],
        ["config", "uploadpack.allowFilter", "true"],
        ["add", "."],
        [*GIT_IDENTITY, "commit", "--message", "Add the images"],
    ):
        subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)


def run_git_server(root):
    """Return a context manager for a running `GitServer` for the repositories under `root`."""
    return serve_in_thread(GitServer(root))
