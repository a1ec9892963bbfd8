"""Copy all that decides what a module computes from one rank to the others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runtime_manager.comm import Lockstep, serialization
from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat.torch_tensors import local_tensor
from runtime_manager.errors import MismatchError, PlacementError
from runtime_manager.modules import extra_state, non_dense
from runtime_manager.state import modes
from runtime_manager.state.inventory import ModuleTensor


def overwrite(call: Lockstep, entries: Iterable[ModuleTensor], src: int) -> None:
    """Give the dense tensors among `entries` the source's values, pairing them by name."""
    tensors = (entry.tensor for entry in sorted(entries, key=lambda entry: entry.name))
    call.overwrite([_memory(each) for each in tensors if not non_dense.is_non_dense(each)], src)


def _memory(tensor: Tensor) -> Tensor:
    """A plain tensor with this rank's elements of a DTensor, or of any other subclass."""
    if is_plain(tensor := local_tensor(tensor)):
        return tensor
    layout = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*layout)


@contextmanager
def copying_state(
    call: Lockstep,
    module: nn.Module,
    entries: Iterable[ModuleTensor],
    src: int,
    skips: Callable[[str], bool] = lambda name: False,
    mismatch: type[MismatchError | PlacementError] = PlacementError,
) -> Iterator[None]:
    """Copy modes, extra state and non-dense tensors, around a block that fills the dense ones.

    What cannot be copied is refused before anything changes. The modes are set before the block,
    since a module's `train` may write to its weights, and are restored after an error. The rest is
    written after it, since `set_extra_state` may read the weights.

    Args:
        entries: The tensors that are being filled.
        skips: Whether the state under a name is each rank's own.
        mismatch: What to raise if the ranks' modules differ.
    """

    def kept(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if not skips(name)}

    if call.comm.size == 1:
        yield
        return
    holders = kept(non_dense.holders(module, entries))
    described = dict.fromkeys(extra_state.declared_keys(module), "extra state")
    described |= {name: non_dense.describe(holder) for name, holder in holders.items()}
    described |= non_dense.describe_graphs(module)
    call.require_same_tensors(kept(described), src, mismatch)

    sent = None
    if is_src := call.comm.rank == src:
        extra = kept(extra_state.extra_state(module))
        others = {name: non_dense.read(holder) for name, holder in holders.items()}
        sent = modes.training_modes(module), _each(_dump, extra), _each(_dump, others)
    training, *pickles = call.broadcast(sent, src)
    extra, others = ({} if is_src else _each(_load, named) for named in pickles)
    extra_state.refuse_unloadable(module, extra)
    call.barrier()

    with ExitStack() as undo:
        undo.callback(modes.set_training_modes, module, modes.training_modes(module))
        modes.set_training_modes(module, training)
        yield
        for name, state in others.items():
            non_dense.write(holders[name], state)
        extra_state.load_extra_state(module, extra)
        call.barrier()  # So that all ranks undo the call if that fails on one.
        undo.pop_all()


def _dump(value: Any) -> tuple[bytes | int, list[Tensor]]:
    data, tensors, _ = serialization.dumps(value, sys.maxsize)
    return data, [tensor.detach() for tensor in tensors]


def _load(dumped: tuple[bytes | int, list[Tensor]]) -> Any:
    return serialization.loads(*dumped)


def _each(convert: Callable[[Any], Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Pickle or unpickle values one by one, so that an error has a name."""
    converted = {}
    for name, value in named.items():
        try:
            converted[name] = convert(value)
        except Exception as error:
            raise PlacementError(
                f"{name!r} cannot be copied from src ({type(error).__name__}: {error}). "
                "Make it something that pickle takes, or add it to the module after this call."
            ) from error
    return converted
