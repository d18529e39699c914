"""Gives a distributed model's `fit` its backups, and its journal in an elastic job."""

import keras

from hvdtape._fit.call import FitCall
from hvdtape._recovery.backups.callback import BackupCallback
from hvdtape._recovery.elastic.fit import ElasticFit
from hvdtape._recovery.elastic.journal import Journal, active_journal


def supervise(call: FitCall) -> keras.callbacks.History:
    journal = active_journal.get()
    if journal is not None and journal.follows_fits:
        return _run_elastically(call, journal)
    if call.keeper is None:
        return call.run([])
    backup = BackupCallback(call)
    call.cleanup.enter_context(backup.keeper.handling_sigterm())
    return call.run([backup])


def _run_elastically(call: FitCall, journal: Journal) -> keras.callbacks.History:
    """The backup does not handle SIGTERM here, where it makes one rank leave and others go on."""
    elastic = ElasticFit(journal, call) if journal.is_kept else None
    if elastic and elastic.progress.is_finished:
        return elastic.skip()
    follows_change = elastic.resumes if elastic else journal.has_restarted
    backup = None if call.keeper is None else BackupCallback(call, follows_change)
    if elastic:
        elastic.backup = backup
    history = call.run([found for found in (backup, elastic) if found])
    return elastic.end(history) if elastic else history
