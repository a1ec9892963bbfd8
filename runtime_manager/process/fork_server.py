"""Imported by multiprocessing's fork server, to make it outlive a rank's stop signals.

A DataLoader's worker exits when the process that forked it does. So a signal to the whole process
group would end the workers before the rank could finish its step.
"""

import os
import signal

# All that schedulers send. The server ignores SIGINT already, and ends when its last client does.
_NAMES = "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGALRM", "SIGXCPU"
_handlers = {n: signal.signal(n, lambda *_: None) for n in map(signal.Signals.__getitem__, _NAMES)}


def _restore_handlers() -> None:
    """The server's children are not all workers, and the others must end as usual."""
    while _handlers:
        signal.signal(*_handlers.popitem())


os.register_at_fork(after_in_child=_restore_handlers)
