"""Ranks on this machine, forked from a server that has imported torch once.

    caller -> server -> one supervisor a job -> ranks

`multiprocessing` is not used: it imports `__main__` again, which breaks notebooks and scripts
without a guard. Importing this package does not import torch.
"""

from runtime_manager.spawn.launching import launch

__all__ = ["launch"]
