"""Shard a module with torch's `fully_shard`, with every shard cut from the source rank's weights.

All ranks shard the module while it is on meta. The weights then arrive a few at a time, and each
rank keeps its part of them, so a rank that started on meta never holds them all. Of stored weights
it reads only that part.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor, nn

from runtime_manager.comm import Group, Lockstep
from runtime_manager.comm.buckets import runs
from runtime_manager.compat.torch_fsdp import fsdp_units
from runtime_manager.compat.torch_modules import convert_tensors, is_scripted
from runtime_manager.compat.torch_tensors import is_dtensor, local_tensor, share_hooks
from runtime_manager.errors import PlacementError
from runtime_manager.modules import generation, mixed_precision, stale, tensor_parallel
from runtime_manager.modules.memory import copy_own_part, lend, relocate
from runtime_manager.modules.source import Filling, Source
from runtime_manager.modules.state import overwrite
from runtime_manager.state.inventory import (
    ModuleTensor,
    describe,
    overlapping,
    plain_attributes,
    put_back,
)
from runtime_manager.step.fsdp import FsdpModel

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Blocks = type[nn.Module] | str | Iterable[type[nn.Module] | str]
_Classes = tuple[type[nn.Module] | str, ...]

_BUCKET_BYTES = 8 * 2**20


class _Groups(Protocol):
    def of_mesh(self, mesh: DeviceMesh) -> Group: ...
    def find(self, which: object) -> Group | None: ...


def wrap_fsdp(
    call: Lockstep,
    groups: _Groups,
    module: nn.Module,
    given: DeviceMesh | None,
    make_mesh: Callable[[], DeviceMesh],
    blocks: Blocks,
    filling: Filling,
    is_mixed: bool,
    options: dict[str, Any],
) -> DeviceMesh:
    """Apply `fully_shard` to each submodule of a class in `blocks`, then to `module`.

    `call` is over the ranks of the mesh, which is returned: the `given` one, or else `make_mesh`'s.
    """

    def check() -> Callable[[], DeviceMesh]:
        """Check and compare the arguments, and return what then shards the module."""
        mesh = make_mesh() if given is None else given
        source = Source(call, module, filling, allow_dtensors=True)
        tensor_parallel.refuse_other_meshes(module, mesh)
        classes, kwargs = _check_blocks(blocks, module), _check_options(options)
        policy = (
            mixed_precision.fsdp_policy(module) if is_mixed and "mp_policy" not in kwargs else None
        )
        if policy is not None:
            mixed_precision.warn_of_rounded_steps(module)
            kwargs = {**kwargs, "mp_policy": policy}
        entries = source.tensors()
        _refuse_unshardable(module, entries, sharded := _sharded(entries, kwargs))
        call.require_same("the arguments", _describe_arguments(mesh, classes, kwargs))
        call.require_same_tensors(describe(entries), source.rank)
        call.require_same_tensors(_describe_layout(sharded), source.rank)
        return functools.partial(
            _shard, call, groups.find, module, mesh, source, entries, classes, kwargs, bool(policy)
        )

    if given is None or (split_over := tensor_parallel.mesh_of(module, given)) is None:
        return call.run(lambda: check()())

    # The calls on the mesh run inside one across it, so that an error reaches the ranks of both.
    across = Lockstep(groups.of_mesh(split_over), "wrap_fsdp")

    def shard_each_part() -> DeviceMesh:
        shard = call.run(check)
        replicated = tensor_parallel.replicated_names(across, module)
        mesh = call.run(shard)
        tensor_parallel.copy_replicated(across, module, replicated)
        return mesh

    return across.run(shard_each_part)


def _sharded(entries: list[ModuleTensor], kwargs: dict[str, Any]) -> list[ModuleTensor]:
    ignored = kwargs.get("ignored_params") or ()
    return [entry for entry in entries if entry.kind == "parameter" and entry.tensor not in ignored]


def _shard(
    call: Lockstep,
    group_of: Callable[[Any], Group | None],
    module: nn.Module,
    mesh: DeviceMesh,
    source: Source,
    entries: list[ModuleTensor],
    classes: _Classes,
    kwargs: dict[str, Any],
    is_mixed: bool,
) -> DeviceMesh:
    device = torch.device("cpu") if mesh.device_type == "cpu" else call.comm.device
    with source.filling(entries) as (entries, undo):
        call.barrier()  # torch shards a module only once, so none may begin if one failed.
        sharded = _sharded(entries, kwargs)
        whole = set(entries).difference(sharded)
        undo.callback(put_back, module, sharded)
        relocate(whole, lambda e: (source.device_for(e, device), e.tensor.dtype), undo)
        _shard_empty(module, _units(module, classes, sharded), sharded, mesh, device, kwargs)
        overwrite(call, source.sent(whole), source.rank)
        sent = source.sent(sharded)
        for run in runs([local_tensor(entry.tensor).nbytes for entry in sent], _BUCKET_BYTES):
            _fill_shards(call, module, sent[run], source, device)
    stale.track(*fsdp_units(module))
    replaced = {entry.name: entry.tensor for entry in sharded}
    for name, old in replaced.items():
        share_hooks(old, module.get_parameter(name))
    reshards = kwargs.get("reshard_after_forward") is None
    generation.support(
        module, FsdpModel(call, module, whole, group_of, replaced, reshards), is_mixed
    )
    if is_mixed:
        mixed_precision.apply_to_fsdp(module, device)
    return mesh


def _check_blocks(blocks: object, module: nn.Module) -> _Classes:
    one = isinstance(blocks, (str, nn.Module)) or not isinstance(blocks, Iterable)
    classes: tuple[Any, ...] = (blocks,) if one else tuple(cast(Iterable[Any], blocks))
    for block in classes:
        if not (
            issubclass(block, nn.Module) if isinstance(block, type) else isinstance(block, str)
        ):
            given = repr(block) if isinstance(block, type) else f"a {type(block).__name__}"
            raise TypeError(
                f"blocks must hold module classes or their names, as in [Block], not {given}."
            )
    if classes and not any(_matches(submodule, classes) for submodule in module.modules()):
        present = sorted({type(submodule).__name__ for submodule in module.modules()})
        raise ValueError(
            f"The module has no {' or '.join(map(_name, classes))} for blocks to match. "
            f"Its classes are {', '.join(present)}."
        )
    return classes


def _matches(module: nn.Module, classes: _Classes) -> bool:
    """Like `isinstance`, for the names of classes too."""
    names = {base.__name__ for base in type(module).__mro__}
    return any(c in names if isinstance(c, str) else isinstance(module, c) for c in classes)


def _name(block: type[nn.Module] | str) -> str:
    return block if isinstance(block, str) else block.__name__


def _check_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Catch a misspelt option first: torch never shards a module on which it has once failed."""
    from torch.distributed.fsdp import fully_shard

    known = [name for name in inspect.signature(fully_shard).parameters if name != "module"]
    for name in kwargs:
        if name not in known:
            raise TypeError(f"fully_shard has no option {name!r}. It has {', '.join(known)}.")
    if kwargs.get("ignored_params") is None:
        return kwargs
    return {**kwargs, "ignored_params": set(kwargs["ignored_params"])}


def _refuse_unshardable(
    module: nn.Module, entries: list[ModuleTensor], sharded: list[ModuleTensor]
) -> None:
    """FSDP replaces each parameter, which would silently cut any other way to reach it."""
    names = {id(entry.tensor): entry.name for entry in sharded}
    for name, tensor, _ in plain_attributes(module):
        if id(tensor) in names:
            raise PlacementError(
                f"{name!r} is a plain reference to {names[id(tensor)]!r}, which FSDP replaces. "
                "Read the parameter from its module when it is needed."
            )
    for sharing in overlapping(entries):
        if len(sharing) > 1 and any(id(entry.tensor) in names for entry in sharing):
            raise PlacementError(
                f"{sharing[0].name!r} and {sharing[1].name!r} share memory, which FSDP cannot "
                "keep. Tie them as one parameter, as in head.weight = embedding.weight."
            )
    for entry in sharded:
        if is_scripted(module.get_submodule(entry.name.rpartition(".")[0])):
            raise PlacementError(
                f"{entry.name!r} is in a TorchScript module, which FSDP cannot shard. "
                "Leave the module unscripted, or pass its parameters in ignored_params=."
            )
        if entry.tensor.ndim == 0:
            raise PlacementError(
                f"{entry.name!r} is a scalar, which FSDP cannot shard. Give it the shape [1]."
            )


def _describe_arguments(mesh: DeviceMesh, blocks: _Classes, kwargs: dict[str, Any]) -> str:
    parts = [f"mesh={tuple(mesh.shape)}", f"blocks={sorted(map(_name, blocks))}"]
    for name, value in sorted(kwargs.items()):
        comparable = value is None or isinstance(value, int) or dataclasses.is_dataclass(value)
        parts.append(f"{name}={value!r}" if comparable else f"{name}=...")
    return ", ".join(parts)


def _describe_layout(sharded: Iterable[ModuleTensor]) -> dict[str, str]:
    """FSDP packs parameters, and the gradients of those that train, by position and not by name."""
    return {
        entry.name: f"sharded at position {position}, requires_grad={entry.tensor.requires_grad}"
        for position, entry in enumerate(sharded)
    }


def _units(module: nn.Module, classes: _Classes, sharded: list[ModuleTensor]) -> list[nn.Module]:
    """Return the modules to shard, inner ones first.

    A block with a parameter tied outside it is left to the unit around it, which keeps the tie.
    """
    prefixes: dict[nn.Module, list[str]] = {}
    for path, submodule in module.named_modules(remove_duplicate=False):
        if submodule is not module and _matches(submodule, classes):
            prefixes.setdefault(submodule, []).append(f"{path}.")
    ties = [entry.names for entry in sharded if len(entry.names) > 1]

    def splits_a_tie(block: nn.Module) -> bool:
        inside = tuple(prefixes[block])
        return any(len({name.startswith(inside) for name in names}) > 1 for names in ties)

    blocks = [block for block in prefixes if not splits_a_tie(block)]
    blocks.sort(key=lambda block: -max(prefix.count(".") for prefix in prefixes[block]))
    return [*blocks, module]


def _shard_empty(
    module: nn.Module,
    units: list[nn.Module],
    sharded: list[ModuleTensor],
    mesh: DeviceMesh,
    device: torch.device,
    kwargs: dict[str, Any],
) -> None:
    """Replace the parameters with unfilled shards. The old objects keep their values."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    with ExitStack() as on_meta:
        for entry in sharded:
            lend(entry.tensor, _on_meta(entry.tensor), on_meta)
        # FSDP takes the current device, which is GPU 0 in a new thread and before `start`.
        with torch.accelerator.device_index(device.index):
            for unit in units:
                fully_shard(unit, mesh=mesh, **kwargs)

    if isinstance(kwargs.get("offload_policy"), CPUOffloadPolicy):
        device = torch.device("cpu")
    convert_tensors(
        module, lambda t: torch.empty_like(t, device=device) if is_dtensor(t) and t.is_meta else t
    )


def _on_meta(tensor: Tensor) -> Tensor:
    if is_dtensor(tensor):
        return torch.empty_like(tensor, device="meta", memory_format=torch.contiguous_format)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _fill_shards(
    call: Lockstep, module: nn.Module, bucket: list[ModuleTensor], source: Source, to: torch.device
) -> None:
    """Keep this rank's part of a few weights. Their whole copies are freed when this returns."""
    weights = (local_tensor(entry.tensor) for entry in bucket)
    values = [w.to(to) if source.is_here else w.new_empty(w.shape, device=to) for w in weights]
    call.overwrite(values, source.rank)
    for entry, value in zip(bucket, values, strict=True):
        copy_own_part(module.get_parameter(entry.name), value, entry.tensor)
