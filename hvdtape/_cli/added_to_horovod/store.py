"""Closes the key-value stores of `horovodrun` to all who lack the job's secret.

Some of their values are unpickled, so whoever could write one could run code as the user.
"""

import hmac
import http.server
import json
import os
import secrets
import shlex
import socket
import socketserver
from collections.abc import Mapping
from http import HTTPStatus

from horovod.runner.common.util.env import is_kubeflow_mpi
from horovod.runner.util import remote

SECRET = "HOROVOD_STORE_SECRET"


def make_secret() -> None:
    """Only `horovodrun` and `horovod.run` do. Ray and Spark would not hand it to their workers."""
    os.environ[SECRET] = os.environ.get(SECRET) or secrets.token_hex(32)


def credentials() -> dict[str, str]:
    return {"Authorization": f"Bearer {os.environ[SECRET]}"} if SECRET in os.environ else {}


def get_remote_command(quoted_command: str, **options: object) -> str:
    """Sends the secret as input, because every user of a host can read its command lines."""
    if is_kubeflow_mpi():  # Its agent has no input, and its pods have no other users.
        source, receive = "", f"export {SECRET}={shlex.quote(os.environ[SECRET])}; "
    else:
        source, receive = f"printenv {SECRET} | ", f"read -r {SECRET}; export {SECRET}; "
    return source + str(remote.get_remote_command(shlex.quote(receive) + quoted_command, **options))


def look_up(scope: Mapping[str, bytes], key: str) -> bytes | None:
    """The key "*" stands for the whole scope, so that a roll call takes one request."""
    if key != "*":
        return scope.get(key)
    return json.dumps({name: value.decode("latin-1") for name, value in scope.items()}).encode()


class HTTPServer(http.server.HTTPServer):
    request_queue_size = socket.SOMAXCONN  # All ranks may ask at once.

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # With no lookup of a name, which can take long.


class GuardedHandler(http.server.BaseHTTPRequestHandler):
    def parse_request(self) -> bool:
        """Runs before every method, and before a body is read."""
        if not super().parse_request():
            return False
        for name, expected in credentials().items():
            if not hmac.compare_digest(self.headers.get(name, "").encode(), expected.encode()):
                self.send_error(HTTPStatus.FORBIDDEN, "The request lacks the job's secret")
                return False
        return True
