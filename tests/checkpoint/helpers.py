"""What the tests of checkpoints share."""

import contextlib
import logging

import torch
from torch import nn

from runtime_manager import DistributedRuntime


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def numbers(folder):
    return [int(name[-8:]) for name in names(folder) if name.startswith("checkpoint_")]


@contextlib.contextmanager
def logged():
    """Yield the list of the runtime's warnings, in a rank too."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("runtime_manager").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("runtime_manager").removeHandler(handler)


def values(ranks, function, *args, nproc=2, **options):
    """What `function(manager, *args)` returns on each rank of a new job."""
    config = {"device": "cpu", "timeout": 60, **options.pop("config", {})}
    outcomes = ranks.run(_in_job, config, function, *args, nproc=nproc, timeout=150, **options)
    assert [each.traceback for each in outcomes if each.failed or each.unfinished] == []
    return [each.value for each in outcomes]


def _in_job(config, function, *args):
    with DistributedRuntime(config) as manager:
        return function(manager, *args)


class Stamped:
    """A state in which every number is the step's, so that a mixed checkpoint shows."""

    def __init__(self, manager, width=16):
        layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.state = {"model": manager.wrap_fsdp(layers), "whole": torch.zeros(width), "step": 0}
        self.at(0)

    def _tensors(self):
        return [self.state["whole"], *(p.to_local() for p in self.state["model"].parameters())]

    @torch.no_grad()
    def at(self, step):
        self.state["step"] = step
        for tensor in self._tensors():
            tensor.fill_(step)
        return self.state

    def load(self, path, **options):
        """Return the step."""
        DistributedRuntime().load_checkpoint(path, self.state, **options)
        assert all((tensor == self.state["step"]).all() for tensor in self._tensors()), path
        return self.state["step"]
