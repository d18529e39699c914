"""The key-value store that `horovodrun --gloo` serves."""

import contextlib
import http.client
import os


def request(method: str, path: str, body: str | None = None, timeout: float = 2.0) -> bytes:
    """A missing value is empty. Raises `OSError` if the store is out of reach."""
    host = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=timeout)) as connection:
        connection.request(method, path, body)
        return connection.getresponse().read()
