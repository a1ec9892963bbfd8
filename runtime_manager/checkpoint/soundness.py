"""Which of a state's tensors are parameters, and so must be finite and equal in a sound checkpoint.

A state dict does not say which of its tensors are, so there it goes by memory, and else by name.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager.checkpoint.entries import Entry
from runtime_manager.checkpoint.memory import is_stored_as_tensor, memories, memory_of
from runtime_manager.checkpoint.values import leaves_by_path, trains
from runtime_manager.compat.torch_modules import is_state_dict
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import is_running_statistic
from runtime_manager.state.leaves import extremes
from runtime_manager.step.models import running

_OF_PARAMETER = re.compile(r"(^|\.)(weight|bias)[^.]*$")


def is_finite(tensor: Tensor, is_guess: bool = False) -> bool:
    """What is only guessed to be a parameter may be a mask, which has minus infinity."""
    if "float4" in str(tensor.dtype):  # torch cannot convert it, and it has no such values.
        return True
    numbers = map(float, extremes(tensor))
    return all(math.isfinite(each) or (is_guess and each < 0) for each in numbers)


class Parameters:
    """Made from each entry with its state.

    Attributes:
        buffers: The memory of the buffers in state dicts, which may differ by rank.
        are_loose_finite: Whether those outside modules are. The writer cannot look into objects.
    """

    def __init__(self, states: Sequence[tuple[Entry, Any]]) -> None:
        known: list[Any] = []
        named: list[tuple[str, Tensor, bool]] = []
        for entry, state in states:
            if isinstance(owner := entry.value, nn.Module):
                known += wrappers.parameter_names(owner).values()
            elif isinstance(owner, Optimizer):
                known += (each for group in owner.param_groups for each in group["params"])
            else:
                tensors = (x for x in leaves_by_path(state).items() if isinstance(x[1], Tensor))
                named += (
                    (str(path[-1:] and path[-1]), x, is_state_dict(state)) for path, x in tensors
                )
        wrapped = [module for model in running() if named and (module := model.module())]
        known += (each for module in wrapped for each in wrappers.parameter_names(module).values())
        trained = [each for _, each, _ in named if trains(each)]
        self.buffers = memories(each for module in wrapped for each in module.buffers())
        self.buffers |= memories(each for name, each, _ in named if is_running_statistic(name))
        self._known = memories({id(each): each for each in (*known, *trained)}.values())
        likely = (x for name, x, is_whole in named if is_whole or _OF_PARAMETER.search(name))
        self._guessed = memories(likely) - self._known - self.buffers
        self.are_loose_finite = all(map(is_finite, trained))

    def are_guesses(self, tensors: dict[str, Tensor]) -> dict[str, bool]:
        """For each of these that is a parameter, whether that is a guess."""
        found = ((key, memory_of(each)) for key, each in tensors.items())
        return {key: at not in self._known for key, at in found if self._has(at)}

    def __contains__(self, value: Any) -> bool:
        return is_stored_as_tensor(value) and self._has(memory_of(value))

    def _has(self, memory: Hashable) -> bool:
        return memory in self._known or memory in self._guessed
