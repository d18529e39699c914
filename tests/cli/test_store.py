"""The store of a `horovodrun` that this test has started on loopback serves its own job alone."""

import base64
import contextlib
import http.client
import pickle
import re
from http import HTTPStatus

import pytest

import hvdtape as hvd
from tests.support import jobs

TELL = 'echo "store $HOROVOD_GLOO_RENDEZVOUS_PORT $HOROVOD_STORE_SECRET end"; exec sleep 300'


class Touch:
    """Unpickling it makes the file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def status_of(port, method, path, secret=None, body=None):
    headers = {} if secret is None else {"Authorization": f"Bearer {secret}"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as store:
        store.request(method, path, body, headers)
        with contextlib.suppress(http.client.RemoteDisconnected):
            return store.getresponse().status


@pytest.mark.parametrize("is_elastic", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_store_listens_on_the_named_interface_and_needs_the_secret(tmp_path, is_elastic):
    way = ["--host-discovery-script", "echo localhost:1"] if is_elastic else ["--gloo"]
    job = jobs.Job(["horovodrun", "-np", 1, "--network-interface", "lo", *way, "sh", "-c", TELL])
    try:
        job.wait_for(" end")
        port, secret = re.search(r"store (\d+) (\w*) end", job.output).groups()
        marker = tmp_path / "unpickled"
        request = ("PUT", "/worker_addresses/localhost:0")
        body = base64.b64encode(pickle.dumps(Touch(marker)))
        for wrong in (None, "", secret[:-1], "\xe9"):
            refusal = status_of(port, *request, wrong, body)
            assert not marker.exists()
            assert refusal == HTTPStatus.FORBIDDEN
        for method in ("GET", "PUT", "DELETE", "HEAD"):
            for path in ("/heartbeat/localhost:0:1", "/global/0", "/README.md"):
                assert status_of(port, method, path) == HTTPStatus.FORBIDDEN
        assert status_of(port, "GET", "/global/0", secret) == HTTPStatus.NOT_FOUND
        processes = job.processes()
        sockets = [found for process in processes for found in process.net_connections()]
        assert {s.laddr for s in sockets if s.status == "LISTEN"} == {("127.0.0.1", int(port))}
        assert not any(secret in word for process in processes for word in process.cmdline())
        status_of(port, *request, secret, body)
        assert marker.exists() == is_elastic  # So it is the secret that made the difference.
    finally:
        job.kill()
        job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["use_gloo", "use_mpi"])
def test_horovods_own_run_still_reaches_its_store(way):
    program = f"import horovod; print(horovod.run(lambda: 7, num_proc=2, {way}=True))"
    assert "[7, 7]" in jobs.succeed(None, 1, "-c", program)


def test_a_store_with_no_secret_stops_the_job(monkeypatch):
    """A Horovod that `install-horovod` did not build gives its workers none."""
    monkeypatch.setenv("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1")
    with pytest.raises(RuntimeError, match=r"open to all.*hvdtape install-horovod --force"):
        hvd.init()
