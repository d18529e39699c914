"""Starts and stops the timeline."""

from pathlib import Path

from hvdtape._comm.job import current


def start_timeline(file_path: str | Path, mark_cycles: bool = False) -> None:
    """Starts recording every rank's collectives, also those of steps that are traced already.

    Args:
        file_path: The JSON file that rank 0 writes, for Perfetto.
        mark_cycles: Horovod's; it changes nothing.

    Examples:
        >>> hvd.start_timeline("timeline.json")
        >>> hvd.barrier()
        >>> hvd.stop_timeline()
    """
    job = current.job()
    job.timeline.start(Path(file_path), job.world, list(filter(None, job.sets.values())))


def stop_timeline() -> None:
    """Writes the timeline, if one is running. `shutdown` does so too.

    Examples:
        >>> hvd.start_timeline("timeline.json")
        >>> hvd.stop_timeline()
        >>> any(hvd.allgather_object(tf.io.gfile.exists("timeline.json")))
        True
    """
    job = current.job()
    job.timeline.stop(job.world)
