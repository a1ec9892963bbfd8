"""List a module's distinct tensors with their ties, in a form that ranks can compare."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from runtime_manager import nested
from runtime_manager.comm.tensors import dtype_name, is_plain
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_tensors import is_dtensor, local_tensor
from runtime_manager.errors import PlacementError

# An "attribute" is a tensor that a module holds without registering it. A "derived" one is
# recomputed before each forward, by torch's weight_norm, spectral_norm or pruning hooks.
Kind = Literal["parameter", "buffer", "attribute", "derived", "tensor"]

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = (Tensor, nn.Parameter)


@dataclass(eq=False)
class ModuleTensor:
    """One tensor, under all the names that it is tied to."""

    names: list[str]
    tensor: Tensor
    kind: Kind

    @property
    def name(self) -> str:
        return min(self.names)

    @property
    def is_registered(self) -> bool:
        return self.kind in ("parameter", "buffer")


@dataclass(frozen=True)
class Cast:
    """`Module.to(dtype)`, but that it drops no imaginary part, and leaves the `kept` ids alone."""

    dtype: torch.dtype | None
    kept: frozenset[int]

    def dtype_for(self, tensor: Tensor, kind: Kind) -> torch.dtype:
        own = tensor.dtype
        if self.dtype is None or kind not in ("parameter", "buffer") or id(tensor) in self.kept:
            return own
        casts = own.is_floating_point or (own.is_complex and self.dtype.is_complex)
        return self.dtype if casts else own


def qualified(path: str, name: str) -> str:
    """Return the full name of an attribute of the submodule at `path`."""
    return f"{path}.{name}" if path else name


def distinct(named: Iterable[tuple[str, Tensor, Kind]]) -> list[ModuleTensor]:
    """Return one entry for each tensor object."""
    entries: dict[int, ModuleTensor] = {}
    for name, tensor, kind in named:
        entries.setdefault(id(tensor), ModuleTensor([], tensor, kind)).names.append(name)
    return list(entries.values())


def registered(module: nn.Module) -> list[ModuleTensor]:
    """Return the parameters, then the buffers, non-persistent ones too."""
    named: list[tuple[str, Tensor, Kind]] = []
    named += [(n, t, "parameter") for n, t in module.named_parameters(remove_duplicate=False)]
    named += [(n, t, "buffer") for n, t in module.named_buffers(remove_duplicate=False)]
    return distinct(named)


def plain_attributes(module: nn.Module) -> Iterator[tuple[str, Tensor, Kind]]:
    """Yield the tensors that submodules hold as attributes, or in lists, tuples and dicts."""
    for path, owner in module.named_modules():
        parameters = {name for name, _ in owner.named_parameters(recurse=False)}
        for name, value in vars(owner).items():
            # An RNN keeps its own list of its parameters up to date.
            if name in _MODULE_INTERNALS or (isinstance(owner, nn.RNNBase) and name[0] == "_"):
                continue
            derived = f"{name}_orig" in parameters or {f"{name}_g", f"{name}_v"} <= parameters
            for found, tensor in _tensors_in(value, qualified(path, name)):
                yield found, tensor, "derived" if derived else "attribute"


def _tensors_in(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """Other containers stay shut, since a mapping that a module holds may be a file."""
    opened, pending = set(), [(name, value)]
    while pending:
        name, part = pending.pop()
        if isinstance(part, Tensor):
            yield name, part
        elif isinstance(part, (dict, list, tuple)) and id(part) not in opened:
            opened.add(id(part))
            if (found := nested.children(part)) and not nested.are_scalars(found[2]):
                pending += [(name + suffix, item) for suffix, item in nested.named(found)][::-1]


def survey(module: nn.Module, attributes: Collection[str] | None = None) -> list[ModuleTensor]:
    """Return the registered tensors and the named plain attributes (by default, all)."""
    entries = registered(module)
    known = {id(entry.tensor) for entry in entries}
    plain = distinct(named for named in plain_attributes(module) if id(named[1]) not in known)
    return entries + [
        entry for entry in plain if attributes is None or any(n in attributes for n in entry.names)
    ]


def refuse_unplaceable(entries: Iterable[ModuleTensor], allow_dtensors: bool = False) -> None:
    """Refuse what has no one whole value to move: DTensors, lazy tensors and freed ones."""
    for entry in entries:
        if is_dtensor(entry.tensor) and not (allow_dtensors and entry.is_registered):
            raise PlacementError(
                f"{entry.name!r} is a DTensor, so it is already spread over ranks. "
                "Make this call before applying FSDP or tensor parallelism."
            )
        if nn.parameter.is_lazy(entry.tensor):
            raise PlacementError(
                f"{entry.name!r} is lazy, and has no shape yet. "
                "Run one forward pass first, or give the layer its sizes."
            )
        if _is_freed(local_tensor(entry.tensor)):  # torch would read it, and crash.
            raise PlacementError(
                f"The storage of {entry.name!r} has been freed or shrunk, so it has no values. "
                "Make this call while the tensor is whole."
            )


def _is_freed(tensor: Tensor) -> bool:
    if not (is_plain(tensor) and tensor.numel()):
        return False
    return extent([tensor])[1] * tensor.itemsize > tensor.untyped_storage().nbytes()


def refuse_unfillable(entries: Collection[ModuleTensor], allow_dtensors: bool = False) -> None:
    """Refuse what cannot be filled with another rank's bytes."""
    refuse_unplaceable(entries, allow_dtensors)
    for entry in entries:
        tensor = local_tensor(entry.tensor) if allow_dtensors else entry.tensor
        wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise PlacementError(
                f"{entry.name!r} is not a plain dense tensor ({type(tensor).__name__}, "
                f"{tensor.layout}, {tensor.dtype}). Convert it after this call instead of before."
            )
        if entry.kind == "attribute" and tensor.grad_fn is not None:
            raise PlacementError(
                f"{entry.name!r} is an attribute computed from a parameter, and a copy of it "
                "would get no gradient. Compute it in forward(), or detach it."
            )


def extent(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Return the range of elements that non-empty tensors cover in the storage that they share."""
    starts, ends = [], []
    for tensor in tensors:
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        starts.append(int(tensor.storage_offset()))
        ends.append(starts[-1] + reach + 1)
    return min(starts), max(ends)


def ignored_by_ddp(values: Iterable[object]) -> list[ModuleTensor]:
    """The tensors that DDP has been told are each rank's own, in the modules among `values`."""
    modules = (m for value in values if isinstance(value, nn.Module) for m in value.modules())
    return [
        entry
        for module in modules
        if (ignored := torch_ddp.ignored_by_ddp(module))
        for entry in registered(module)
        if not ignored.isdisjoint(entry.names)
    ]


def overlapping(entries: Iterable[ModuleTensor]) -> list[list[ModuleTensor]]:
    """Group entries whose memory overlaps, as after `a.data = b.data`. Most are alone."""
    groups: list[list[ModuleTensor]] = []
    by_storage: dict[tuple[torch.UntypedStorage, torch.dtype], list[ModuleTensor]] = {}
    for entry in entries:
        tensor = entry.tensor
        dtensor = type(tensor) not in _PLAIN and is_dtensor(tensor)
        if entry.kind == "derived" or dtensor or tensor.numel() == 0:
            groups.append([entry])
        else:
            by_storage.setdefault((tensor.untyped_storage(), tensor.dtype), []).append(entry)
    for sharing in by_storage.values():
        if len(sharing) == 1:
            groups.append(sharing)
            continue
        # Neighbours in one flat buffer or mapped file are not tied.
        reached = -math.inf
        for entry in sorted(sharing, key=lambda entry: extent([entry.tensor])):
            start, end = extent([entry.tensor])
            if start >= reached:
                groups.append([])
            groups[-1].append(entry)
            reached = max(reached, end)
    return groups


def describe(entries: Iterable[ModuleTensor], cast: Cast | None = None) -> dict[str, str]:
    """Map each name to all that must agree between ranks once the module is cast."""
    described = {}
    for group in overlapping(entries):
        for entry in group:
            tensor = entry.tensor
            dtype = cast.dtype_for(tensor, entry.kind) if cast else tensor.dtype
            text = _render(entry.kind, dtype, tensor.shape)
            if type(tensor) not in _PLAIN and is_dtensor(tensor):
                text += f", split as {tensor.placements}"  # type: ignore[attr-defined]
            if len(entry.names) > 1:
                text += f", tied as {' = '.join(sorted(entry.names))}"
            if len(group) > 1:
                others = sorted(other.name for other in group if other is not entry)
                offset = tensor.storage_offset() - group[0].tensor.storage_offset()
                text += (
                    f", sharing memory with {', '.join(others)}"
                    f" at offset {offset} with strides {tensor.stride()}"
                )
            described.update(dict.fromkeys(entry.names, text))
    return described


@functools.lru_cache(maxsize=256)  # A model's layers repeat a few shapes.
def _render(kind: Kind, dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{kind} {dtype_name(dtype)}{list(shape)}"


def put_back(module: nn.Module, entries: Iterable[ModuleTensor]) -> None:
    """Register each parameter and buffer under its names again, where another has replaced it."""
    present = {name: entry.tensor for entry in registered(module) for name in entry.names}
    for entry in entries:
        for name in entry.names:
            if entry.is_registered and present.get(name, entry.tensor) is not entry.tensor:
                path, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(path), attribute, entry.tensor)


def is_running_statistic(name: str) -> bool:
    """Whether a buffer is one such as BatchNorm's, by the names that torch gives those."""
    return name.rpartition(".")[2].startswith(("running_", "num_batches_tracked"))
