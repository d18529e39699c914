"""Heartbeats for Horovod's elastic driver. `install-horovod` puts this file into Horovod's build.

The stock driver waits without end for a worker that is stopped or cut off, goes on after a bug in
a worker's code, and never restarts a failed worker if the job has to wait for its host. The first
two change only for a job whose workers send heartbeats.

It runs inside `horovodrun`, and so imports nothing of hvdtape.
"""

import contextlib
import dataclasses
import json
import signal
import threading
import time
from http import HTTPStatus

from horovod.runner.common.util.hosts import SlotInfo
from horovod.runner.elastic import driver, registration, rendezvous
from horovod.runner.elastic.discovery import DiscoveredHosts

_UNCAUGHT_EXCEPTION = 1


@dataclasses.dataclass
class _Worker:
    slot: SlotInfo
    is_latecomer: bool
    deadline: float
    has_heartbeat: bool = False
    is_gone: bool = False


class ElasticDriver(driver.ElasticDriver):
    def start(self, num_proc: int, create_worker_fn: object) -> None:
        self._workers: dict[tuple[str, int], _Worker] = {}
        self._reasons: dict[str, str] = {}
        self._is_short = False
        super().start(num_proc, create_worker_fn)
        threading.Thread(target=self._watch, daemon=True).start()

    def heartbeat(self, host: str, slot: int, seconds: float) -> dict[str, object]:
        """Expects the next one within `seconds`, and tells the worker how the job stands."""
        worker = self._workers.get((host, slot))
        if worker is None or worker.is_gone or not self.has_rank_assignment(host, slot):
            return {"is_member": False, "reasons": self._reasons}
        worker.has_heartbeat, worker.deadline = True, time.monotonic() + seconds
        ready = list(self._worker_registry.get(registration.READY)) if self._is_short else []
        return {
            "is_member": True,
            "reasons": self._reasons,
            "is_latecomer": worker.is_latecomer,
            "hosts_changed": self.get_slot_info(host, slot).rank == 0 and self._would_reassign(),
            "is_broken": self.is_rendezvous_doomed(),
            "least_workers": self._min_num_proc,
            "waiting": [self.get_slot_info(*k).rank for k in ready if self.has_rank_assignment(*k)],
        }

    def record_ready(self, host: str, slot: int) -> None:
        if self.has_rank_assignment(host, slot):  # Any other would take a member's place.
            with contextlib.suppress(RuntimeError):  # It has failed meanwhile, or the job has.
                super().record_ready(host, slot)

    def is_rendezvous_doomed(self) -> bool:
        """Whether a worker has already failed, or given up on the others."""
        return bool(self._worker_registry.get_recorded_slots())

    def resume(self) -> None:
        for key in self._on_failed_hosts():
            self._dismiss(key, "a worker on its host failed")
        super().resume()

    def wait_for_available_slots(self, min_num_proc: int, min_hosts: int = 1) -> DiscoveredHosts:
        self._is_short = self._host_manager.current_hosts.count_available_slots() < min_num_proc
        try:
            return super().wait_for_available_slots(min_num_proc, min_hosts)
        finally:
            self._is_short = False

    def _would_reassign(self) -> bool:
        hosts = self._host_manager.current_hosts
        if hosts.count_available_slots() < self._min_num_proc:
            return True
        return bool(self._get_host_assignments(hosts)[0] != self._host_assignments)

    def _update_host_assignments(self, current_hosts: DiscoveredHosts) -> list[SlotInfo]:
        """Returns the slots that need a new process."""
        failed = self._on_failed_hosts()
        super()._update_host_assignments(current_hosts)
        slots = {(slot.hostname, slot.local_rank): slot for slot in self._rank_assignments.values()}
        for key in self._workers.keys() - slots.keys():
            self._dismiss(key, "the host discovery no longer lists it")
        self._workers = {key: w for key, w in self._workers.items() if key in slots.keys() - failed}
        return [slot for key, slot in slots.items() if key not in self._workers]

    def _on_failed_hosts(self) -> set[tuple[str, int]]:
        hosts = {host for host, _ in self._worker_registry.get(registration.FAILURE)}
        return {key for key in self._workers if key[0] in hosts}

    def _start_worker_process(self, slot_info: SlotInfo) -> None:
        is_latecomer = self._worker_registry.last_rendezvous() > 1
        worker = _Worker(slot_info, is_latecomer, time.monotonic() + self._timeout)
        self._workers[slot_info.hostname, slot_info.local_rank] = worker
        super()._start_worker_process(slot_info)

    def _handle_worker_exit(self, slot_info: SlotInfo, exit_code: int, timestamp: float) -> None:
        key = (slot_info.hostname, slot_info.local_rank)
        worker = self._workers.get(key)
        if worker is None or worker.slot is not slot_info or worker.is_gone:
            return
        self._dismiss(key, _explain(exit_code))
        if exit_code == _UNCAUGHT_EXCEPTION and worker.has_heartbeat:
            self._end_job()
        with contextlib.suppress(threading.BrokenBarrierError):
            super()._handle_worker_exit(slot_info, exit_code, timestamp)

    def _end_job(self) -> None:
        self._shutdown.set()
        with self._wait_hosts_cond:
            self._wait_hosts_cond.notify_all()
        self._worker_registry._barrier.abort()

    def _dismiss(self, key: tuple[str, int], reason: str) -> None:
        if not self._workers[key].is_gone:
            self._workers[key].is_gone = True
            self._reasons = {**self._reasons, f"{key[0]}:{key[1]}": reason}

    def _watch(self) -> None:
        while not self._shutdown.wait(0.2):
            workers = dict(self._workers)
            if not any(worker.has_heartbeat for worker in workers.values()):
                continue
            for key, worker in workers.items():
                if not worker.is_gone and time.monotonic() > worker.deadline:
                    self._dismiss(key, "it stopped answering")
                    failure = (worker.slot, 128 + signal.SIGKILL, time.time())
                    handle = super()._handle_worker_exit  # It waits for all other workers.
                    threading.Thread(target=handle, args=failure, daemon=True).start()


def _explain(exit_code: int) -> str:
    names = {128 + number: f"it got {number.name}" for number in signal.Signals}
    return names.get(exit_code, f"it ended with status {exit_code}")


def create_rendezvous_handler(owner: ElasticDriver) -> type:
    class Handler(rendezvous.create_rendezvous_handler(owner)):  # type: ignore[misc]
        def send_status_code(self, status_code: int) -> None:
            # Gloo would poll for a lost worker's address until its timeout.
            is_missing = status_code == HTTPStatus.NOT_FOUND
            gives_up = is_missing and owner.is_rendezvous_doomed()
            super().send_status_code(HTTPStatus.GONE if gives_up else status_code)

        def _get_value(self, scope: str, key: str) -> bytes | None:
            if scope != "heartbeat":
                return super()._get_value(scope, key)
            host, slot, seconds = key.split(":")
            return json.dumps(owner.heartbeat(host, int(slot), float(seconds))).encode()

    return Handler
