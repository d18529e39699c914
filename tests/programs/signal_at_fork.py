"""A child gets SIGTERM before any hook of hvdtape's has run in it."""

import os
import signal

os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))

from hvdtape._compat import fork  # noqa: E402

with fork.handling(signal.SIGTERM, lambda *_: None):
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
