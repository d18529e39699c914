"""Chooses a communicator's backend, from where its ranks are and what they have."""

from collections.abc import Callable

from hvdtape._comm import gpus
from hvdtape._comm.backends.backend import ProcessBackend
from hvdtape._comm.backends.horovod import ElasticHorovodOnGpus, HorovodBackend
from hvdtape._comm.backends.hosts import HostsBackend
from hvdtape._comm.backends.mpi import MpiBackend
from hvdtape._comm.backends.nccl import NcclBackend
from hvdtape._comm.backends.nccl_check import check_handlers
from hvdtape._comm.backends.shared_memory import SharedMemoryBackend
from hvdtape._comm.consensus import Exchange
from hvdtape._comm.engines.horovod import HorovodEngine, records_timeline
from hvdtape._comm.engines.protocol import ProcessEngine
from hvdtape._comm.locality import Locality, find_locality
from hvdtape._compat.log import logger
from hvdtape._native import nccl
from hvdtape._native.ledger import Ledger


def of_engine(engine: ProcessEngine, ledger: Ledger) -> ProcessBackend:
    """Returns the engine's plain backend, which serves until the ranks have chosen the best one."""
    if engine.comm is not None:
        return MpiBackend(engine.comm, ledger)
    assert isinstance(engine, HorovodEngine)
    return HorovodBackend(engine, ledger)


def choose(
    engine: ProcessEngine,
    plain: ProcessBackend,
    exchange: Exchange,
    silence_limit: float,
    adopt: Callable[[ProcessBackend], None],
) -> None:
    """Chooses the backend and passes it to `adopt`. All ranks call this together.

    `adopt` is called before any wait on a GPU, so that the watchdog can end such a wait.
    `silence_limit` is 0 unless the job is elastic.
    """
    gpu, obstacle = gpus.own_gpu(), ""
    if gpu:
        obstacle = gpus.obstacle_to_own_nccl(engine.has_nccl) or nccl.obstacle_to_loading()
    own = [gpu and gpu.identity, obstacle, records_timeline()]
    identities, obstacles, timelines = zip(*exchange("the choice of GPUs", own), strict=True)
    misfit, obstacle = gpus.obstacle_among(identities), next(filter(None, obstacles), "")
    if misfit and engine.has_nccl:
        raise RuntimeError(misfit)
    host: ProcessBackend
    if any(identities) and (misfit or obstacle):
        host, gpu = _without_own_nccl(engine, plain, bool(silence_limit), misfit, obstacle), None
    else:
        locality = find_locality(engine, exchange, silence_limit)
        host = _in_host_memory(engine, plain, locality, any(timelines))
    if host is not plain:
        plain.close()
    if not gpu:
        adopt(host)
        return
    adopt(backend := NcclBackend(host, gpu, bool(silence_limit)))
    backend.connect(exchange)
    check_handlers(backend, exchange)


def _in_host_memory(
    engine: ProcessEngine, plain: ProcessBackend, locality: Locality, has_timeline: bool
) -> ProcessBackend:
    if locality.is_one_host and locality.group:
        return SharedMemoryBackend(locality.group, plain.ledger)
    if isinstance(engine, HorovodEngine) and (has_timeline or engine.comm is None):
        return HostsBackend(engine, plain.ledger, locality)
    assert isinstance(plain, MpiBackend)
    plain.use_hosts(locality)
    return plain


def _without_own_nccl(
    engine: ProcessEngine, plain: ProcessBackend, is_elastic: bool, misfit: str, obstacle: str
) -> ProcessBackend:
    backend = plain
    if isinstance(engine, HorovodEngine):
        backend = (ElasticHorovodOnGpus if is_elastic else HorovodBackend)(engine, plain.ledger)
    reason = misfit or f"hvdtape does not call NCCL itself, because {obstacle}."
    backend.description = f"{'the NCCL of Horovod' if engine.has_nccl else 'the host'}. {reason}"
    if not engine.has_nccl and engine.rank == 0:
        other = "" if misfit else " Or run `hvdtape install-horovod --nccl`, and use that backend."
        logger.warning(
            "This job has GPUs but no NCCL, so gradients go through the host, which is slow. %s%s",
            reason,
            other,
        )
    return backend
