"""The fork server for tests and benchmarks: several jobs at once, and ranks' own variables."""

import threading

from runtime_manager.spawn import client
from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES


class RankServer(client.RankServer):
    def __init__(self, preload=(*RUNTIME_MODULES, *TRAINING_MODULES)):
        super().__init__(preload)
        self._lock = threading.Lock()
        self._env = None

    def start(self, fn, *args, env=None, print_errors=True, **options):
        """`env` changes the ranks' variables: a mapping, or a function of the rank that gives one.

        A value of `None` unsets the variable.
        """
        with self._lock:
            self._env = env
            return super().start(fn, *args, print_errors=print_errors, **options)

    def run(self, fn, *args, timeout=60.0, **options):
        """`start` a job and wait for it. Ranks alive at `timeout` are ended, as `unfinished`."""
        with self.start(fn, *args, **options) as job:
            if not job.wait(timeout):
                job.collect_stacks()
            return job.finish()

    def _environments(self, nproc, port):
        environments = []
        for rank, variables in enumerate(super()._environments(nproc, port)):
            variables |= self._env(rank) if callable(self._env) else self._env or {}
            environments.append({k: v for k, v in variables.items() if v is not None})
        return environments
