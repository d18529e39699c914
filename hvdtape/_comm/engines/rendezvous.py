"""The key-value store that `horovodrun --gloo` serves."""

import contextlib
import http.client
import os

ADDRESS, SECRET = "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_STORE_SECRET"


def request(method: str, path: str, body: str | None = None, timeout: float = 10.0) -> bytes:
    """Sends a request, and returns the value, or no bytes if there is none. Raises `OSError` if the
    store is out of reach."""
    host, port = os.environ[ADDRESS], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    headers = {"Authorization": f"Bearer {os.environ.get(SECRET)}"}
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=timeout)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        if response.status == http.client.FORBIDDEN:
            raise PermissionError(f"horovodrun refuses this process's {SECRET}.")
        return response.read()


def require_our_launcher() -> None:
    """Only a `horovodrun` with hvdtape's fixes makes a secret. The same fixes give it the roll call
    and the elastic heartbeats, so no other code needs to ask for those."""
    if ADDRESS in os.environ and SECRET not in os.environ:
        raise RuntimeError(
            "This horovodrun lacks hvdtape's fixes, and its store is open to all who reach its "
            "port, which lets them run code. Rebuild it with `hvdtape install-horovod --force`, "
            "and start the job with that horovodrun, or with mpirun."
        )
