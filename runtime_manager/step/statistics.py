"""Running statistics under FSDP, such as BatchNorm's, which each rank has from its batches."""

from __future__ import annotations

from torch import Tensor, nn

from runtime_manager.comm import Communicator
from runtime_manager.comm.ops.broadcast import broadcast_into
from runtime_manager.comm.signature import Origin
from runtime_manager.state.inventory import is_running_statistic

_ORIGIN = Origin("FSDP's copy of running statistics")


class RunningStatistics:
    """Gives all ranks the first one's before they are used, as DDP does.

    Those are the ones that a checkpoint and an export hold, so an evaluation is true of them.
    """

    def __init__(self, comm: Communicator, module: nn.Module) -> None:
        self._comm = comm
        self._layers = [each for each in module.modules() if _statistics(each)]
        self._updated: set[nn.Module] = set()

    def before_forward(self) -> None:
        self._updated.update(layer for layer in self._layers if layer.training)

    def before_all_gather(self) -> None:
        """A forward that gathers nothing may be one rank's alone."""
        stale = (each for each in self._layers if not each.training and each in self._updated)
        if self._updated and (used := list(stale)):
            self._updated.difference_update(used)
            # Through `data`, or a backward that is still to come would refuse them as changed.
            tensors = [tensor.data for layer in used for tensor in _statistics(layer)]
            self._comm.run(_ORIGIN.text, broadcast_into, _ORIGIN, tensors, 0)


def _statistics(layer: nn.Module) -> list[Tensor]:
    return [each for name, each in layer.named_buffers(recurse=False) if is_running_statistic(name)]
