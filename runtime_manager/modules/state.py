"""Copy all that decides what a module computes, besides the memory of its dense tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from runtime_manager.comm import Lockstep, serialization
from runtime_manager.errors import MismatchError, PlacementError
from runtime_manager.modules import extra_state, non_dense
from runtime_manager.state import modes
from runtime_manager.state.inventory import ModuleTensor

_Pickles = dict[str, tuple[bytes | int, list[Tensor]]]


class StateCopy:
    """The source's training modes, extra state and non-dense tensors, on their way to a module.

    `receive` refuses what cannot be copied before it changes anything. The caller then fills the
    dense tensors, and calls `load`.

    Args:
        entries: The tensors that are being filled.
        skips: Whether the state under a name is each rank's own.
    """

    def __init__(
        self,
        call: Lockstep,
        module: nn.Module,
        entries: Iterable[ModuleTensor],
        src: int,
        skips: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._call = call
        self._module = module
        self._src = src
        self._skips = skips
        self._holders = self._kept(non_dense.holders(module, entries))
        self._extra: dict[str, Any] = {}
        self._non_dense: dict[str, Any] = {}

    def receive(
        self,
        undo: ExitStack,
        *,
        requires_grad: bool = False,
        mismatch: type[MismatchError | PlacementError] = PlacementError,
    ) -> None:
        """Get the state, and set the modes, since a module's `train` may write to its weights.

        Args:
            undo: Closing it restores the modes.
            requires_grad: Whether to copy that too.
            mismatch: What to raise if the ranks' modules differ.
        """
        call, module = self._call, self._module
        if call.comm.size == 1:
            return
        call.require_same_tensors(self._describe(), self._src, mismatch)
        is_src = call.comm.rank == self._src
        sent = self._read(requires_grad) if is_src else None
        training, trainable, extra, others = call.broadcast(sent, self._src)
        if not is_src:
            self._extra, self._non_dense = _unpickle(extra), _unpickle(others)
            extra_state.refuse_unloadable(module, self._extra)
        call.barrier()
        if not is_src:
            undo.callback(modes.set_training_modes, module, modes.training_modes(module))
            modes.set_training_modes(module, training)
            if trainable:
                undo.callback(modes.set_trainable, module, modes.trainable(module))
                modes.set_trainable(module, trainable)

    def load(self) -> None:
        """Write the rest. It comes last, since `set_extra_state` may read the weights."""
        for name, state in self._non_dense.items():
            non_dense.write(self._holders[name], state)
        extra_state.load_extra_state(self._module, self._extra)
        self._call.barrier()  # So that all ranks undo the call if that fails on one.

    def _describe(self) -> dict[str, str]:
        return self._kept(
            dict.fromkeys(extra_state.declared_keys(self._module), "extra state")
            | {name: non_dense.describe(holder) for name, holder in self._holders.items()}
            | dict(non_dense.describe_graphs(self._module))
        )

    def _read(self, requires_grad: bool) -> tuple[Any, ...]:
        return (
            modes.training_modes(self._module),
            modes.trainable(self._module) if requires_grad else {},
            _pickle(self._kept(extra_state.extra_state(self._module))),
            _pickle({name: non_dense.read(holder) for name, holder in self._holders.items()}),
        )

    def _kept(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in named.items() if not self._skips(name)}


def _pickle(named: Mapping[str, Any]) -> _Pickles:
    """One by one, so that an error has a name."""
    pickles = {}
    for name, value in named.items():
        try:
            data, tensors, _ = serialization.dumps(value, sys.maxsize)
        except Exception as error:
            raise _uncopyable(name, error) from error
        pickles[name] = data, [tensor.detach() for tensor in tensors]
    return pickles


def _unpickle(pickles: _Pickles) -> dict[str, Any]:
    named = {}
    for name, (data, tensors) in pickles.items():
        try:
            named[name] = serialization.loads(data, tensors)
        except Exception as error:
            raise _uncopyable(name, error) from error
    return named


def _uncopyable(name: str, error: Exception) -> PlacementError:
    return PlacementError(
        f"{name!r} cannot be copied from src ({type(error).__name__}: {error}). "
        "Make it something that pickle takes, or add it to the module after this call."
    )
