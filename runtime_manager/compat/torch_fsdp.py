"""The private API of torch's FSDP."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from runtime_manager.compat.patching import patched

# By what FSDP calls the point in a profile.
_EVENTS = {
    "FSDP::pre_forward": "before_forward",
    "FSDP::post_forward": "after_forward",
    "FSDP::pre_backward": "before_backward",
    "FSDP::post_backward_reshard": "after_backward",
    "FSDP::all_gather": "before_all_gather",
    "FSDP::post_backward_reduce": "before_reduce",
}


def fsdp_units(module: nn.Module) -> list[Any]:
    """The submodules that `fully_shard` was applied to, found without importing it."""
    package = sys.modules.get("torch.distributed.fsdp")
    return [m for m in module.modules() if isinstance(m, package.FSDPModule)] if package else []


def is_fsdp1(module: nn.Module) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and isinstance(module, package.FullyShardedDataParallel)


def fsdp_shards() -> dict[Tensor, Tensor]:
    """For each whole copy of a parameter that FSDP has made in this process, the real parameter."""
    package = sys.modules.get("torch.distributed._composable_state")
    known = list(package._module_state_mapping) if package else []
    return {
        stand_in: parameter.sharded_param
        for group in _groups_of(unit for unit in known if hasattr(type(unit), "_get_fsdp_state"))
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(parameter, name, None)) is not None
    }


def _groups_of(units: Iterable[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (unit._get_fsdp_state() for unit in units):
        several = getattr(state, "_fsdp_param_groups", None)  # An older torch has one or None.
        groups += [state._fsdp_param_group] if several is None else several
    return list(dict.fromkeys(filter(None, groups)))


def fsdp_meshes(module: nn.Module) -> list[Any]:
    """The meshes over which FSDP averages the module's gradients."""
    meshes = (group.mesh_info.mesh for group in _groups_of(fsdp_units(module)))
    return list({id(mesh): mesh for mesh in meshes}.values())


def replace_groups(unit: nn.Module, replacement: Callable[[Any], Any]) -> None:
    """Put `replacement(process_group)` wherever this unit keeps a process group."""
    for group in _groups_of([unit]):
        for info in filter(None, (group.mesh_info, group.post_forward_mesh_info)):
            for name, value in list(vars(info).items()):
                if name.endswith("_process_group") and value is not None:
                    setattr(info, name, replacement(value))


def shards_kept_in_place() -> contextlib.AbstractContextManager[None]:
    """Stop torch 2.9 from moving uneven shards at the first forward and at each `load_state_dict`.

    A state dict from before would keep the old memory, and a save of it would store old weights.
    """
    if torch.__version__ >= "2.10":
        return contextlib.nullcontext()
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    return patched(FSDPParam, "reset_sharded_param", _reset_if_replaced)


def _reset_if_replaced(reset: Callable[[Any], None], parameter: Any) -> None:
    present = getattr(parameter._module_info.module, parameter._module_info.param_name)
    memory = parameter._sharded_param_data.untyped_storage()
    if not (
        present is parameter.sharded_param and present._local_tensor.untyped_storage() is memory
    ):
        reset(parameter)


@contextlib.contextmanager
def fsdp_no_sync(module: nn.Module) -> Iterator[None]:
    """`set_requires_gradient_sync(False)` for a block. FSDP has no way to read that setting."""
    with contextlib.ExitStack() as restore:
        for group in _groups_of(fsdp_units(module)):
            for name in ("reduce_grads", "all_reduce_grads"):
                restore.callback(setattr, group, name, getattr(group, name))
                setattr(group, name, False)
        yield


def param_groups(module: nn.Module) -> list[ParamGroup]:
    units = set(fsdp_units(module))
    return [
        ParamGroup(path, unit, group)
        for path, unit in module.named_modules()
        if unit in units
        for group in _groups_of([unit])
    ]


@contextlib.contextmanager
def out_of_order(root: Any) -> Iterator[None]:
    """Let blocks run in any order, outside the root's forward, and end any forward that fails."""
    (state := root._get_fsdp_state())._lazy_init()  # Else the first block would count as the root.
    with contextlib.ExitStack() as restore:
        for each in state._state_ctx.all_states:
            name = "_states_to_forward_prefetch"
            restore.callback(setattr, each, name, getattr(each, name))
            setattr(each, name, [])
        for each in (*state._state_ctx.all_states, *_groups_of(fsdp_units(root))):
            restore.callback(setattr, each, "_training_state", each._training_state)
        restore.callback(setattr, state._state_ctx, "iter_forward_root", None)
        order = state._comm_ctx.post_forward_order  # Backward would prefetch by it.
        restore.callback(order.__setitem__, slice(None), list(order))
        for group in _groups_of(fsdp_units(root)):
            indices = group._post_forward_indices
            restore.callback(indices.__setitem__, slice(None), list(indices))
        yield


@functools.cache
def _custom_classes() -> tuple[Any, Any]:
    """Subclasses of the default ones, which some of FSDP's other setters insist on."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as defaults

    class Custom:
        def __init__(self, owner: ParamGroup, attempt: Callable[..., bool]) -> None:
            self._owner, self._attempt = owner, attempt

        def __call__(
            self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **options: Any
        ) -> Any:
            op = [options["op"]] if "op" in options else []
            is_ours = not torch.compiler.is_compiling() and group is self._owner.process_groups()[0]
            if is_ours and self._attempt(output_tensor, input_tensor, *op):
                return None
            return super().__call__(output_tensor, input_tensor, group, **options)  # type: ignore[misc]

    bases = defaults.DefaultAllGather, defaults.DefaultReduceScatter
    gathering, reducing = (type(base.__name__, (Custom, base), {}) for base in bases)
    return gathering, reducing


class ParamGroup:
    """The parameters that FSDP gathers and reduces together.

    Attributes:
        name: What errors call its module.
        is_root: Whether that is the whole model.
        unit: That module.
    """

    def __init__(self, path: str, unit: Any, group: Any) -> None:
        self.name = repr(path) if path else f"the {type(unit).__name__.removeprefix('FSDP')}"
        self.is_root, self.unit = not path, unit
        self._state, self._group = unit._get_fsdp_state(), group

    def listen(self, listener: object) -> None:
        """Call the listener's methods that `_EVENTS` names. Some are called twice in a row.

        FSDP makes a label for the profiler at each such point, and that method is replaced. Its
        public `set_custom_all_gather` refuses a unit whose parameters are on several meshes.
        """
        group = self._group
        methods = {label: getattr(listener, name) for label, name in _EVENTS.items()}

        def announce(label: str) -> Any:
            # After forward, `reshard_after_forward` may have left the shards on a smaller group.
            elsewhere = label == "FSDP::all_gather" and group.is_sharded_post_forward
            if label in methods and not (elsewhere or torch.compiler.is_compiling()):
                methods[label]()
            return type(group)._with_fqn(group, label)

        group._with_fqn = announce

    def set_custom_collectives(
        self,
        all_gather: Callable[[Tensor, Tensor], bool],
        reduce_scatter: Callable[[Tensor, Tensor, Any], bool],
    ) -> None:
        """Each gets the result and the input, and returns False to leave the call to torch.

        They see only calls over the group that it is sharded over. torch has no such hook for a
        unit whose parameters are on several meshes.
        """
        if len(_groups_of([self.unit])) == 1:
            gathering, reducing = _custom_classes()
            self.unit.set_custom_all_gather(gathering(self, all_gather))
            self.unit.set_custom_reduce_scatter(reducing(self, reduce_scatter))

    @property
    def has_custom_collectives(self) -> bool:
        """Whether those are still ours. The user may have set others."""
        present = type(self._group._all_gather_comm), type(self._group._reduce_scatter_comm)
        return present == _custom_classes()

    def process_groups(self) -> list[Any]:
        """The one that it is sharded over, and the one that it is replicated over; or None."""
        names = "shard_process_group", "replicate_process_group"
        return [getattr(self._group.mesh_info, name, None) for name in names]

    def shards(self) -> list[Tensor]:
        return [each.sharded_param for each in self._group.fsdp_params]

    def copies(self) -> list[Tensor]:
        """The whole copies, which the first forward makes. They have memory while `is_whole`."""
        return [
            p._unsharded_param for p in self._group.fsdp_params if hasattr(p, "_unsharded_param")
        ]

    def has_gradients(self) -> tuple[bool, ...]:
        """For each parameter, whether it has a whole gradient that is yet to be reduced."""
        return tuple(
            each.unsharded_accumulated_grad is not None
            or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
            for each in self._group.fsdp_params
        )

    def drop_gradient(self, index: int) -> None:
        parameter = self._group.fsdp_params[index]
        parameter.unsharded_accumulated_grad = parameter._unsharded_param.grad = None

    def match_gradient_dtypes(self) -> None:
        """Those that are held back have `reduce_dtype`, and FSDP refuses others beside them."""
        parameters = self._group.fsdp_params
        if any(each.unsharded_accumulated_grad is not None for each in parameters):
            for each in parameters:
                if each.unsharded_accumulated_grad is None:
                    each.to_accumulated_grad_if_needed()

    def drop_partial_reduction(self) -> None:
        self._group._partial_reduce_output = None

    @property
    def holds_back(self) -> bool:
        """Whether a backward leaves the shards without their gradients."""
        is_partial = self.process_groups()[1] is not None and not self.all_reduces
        return is_partial or not self._group.reduce_grads

    def reduced(self, has_gradients: tuple[bool, ...]) -> tuple[bool, ...]:
        """For each parameter, whether the reduction has it, given what `has_gradients` said."""
        if not getattr(self._group, "reduce_scatter_unused_params", False):
            return has_gradients
        pairs = zip(has_gradients, self.copies(), strict=False)
        return tuple(has or copy.requires_grad for has, copy in pairs)

    @property
    def awaits_all_reduce(self) -> bool:
        """Whether it holds gradients that are reduced only among the ranks of its shards."""
        return self._group._partial_reduce_output is not None

    @property
    def all_reduces(self) -> bool:
        return bool(self._group.all_reduce_grads)

    @property
    def is_whole(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def stays_whole(self) -> bool:
        """Whether it is whole, and will be after its forward."""
        return self.is_whole and not self._group._reshard_after_forward

    @property
    def is_outermost(self) -> bool:
        """Whether the present forward began in its module."""
        return self._state._state_ctx.iter_forward_root is self._state

    def reshard(self) -> None:
        self._group._to_sharded()
