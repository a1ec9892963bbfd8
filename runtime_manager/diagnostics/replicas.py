"""Comparing what should be the same on all ranks, bit for bit."""

from __future__ import annotations

import collections
import hashlib
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from torch import Tensor, nn

from runtime_manager.comm.tensors import dtype_name
from runtime_manager.compat import torch_modules
from runtime_manager.compat.torch_api import ignored_by_ddp, is_dtensor
from runtime_manager.diagnostics.fingerprints import fingerprints
from runtime_manager.diagnostics.leaves import Kind, Leaf, leaves_of_arguments, plain_parts
from runtime_manager.errors import MismatchError, group_ranks, name_ranks, outliers
from runtime_manager.modules.agreement import ModuleCall, collective
from runtime_manager.modules.inventory import registered

_SHOWN = 3
_CAUSES: dict[str, str] = {
    "setting": (
        "Every rank must give its optimizer the same settings. A scheduler that reads a metric, "
        "such as ReduceLROnPlateau, needs the same number on all ranks: all_reduce it first."
    ),
    "mode": "Call train() and eval() on all ranks, and not only on the one that evaluates.",
    "step": (
        "The ranks have taken different numbers of optimizer steps. To skip a step, as on a bad "
        "loss, decide with sync_any, so that all ranks skip it."
    ),
    "parameter": (
        "The likely causes are a forward pass through the unwrapped module, so that DDP never "
        "averages the gradients; an optimizer step that some ranks skip; a learning rate that "
        "differs; or weights that one rank changes or loads alone."
    ),
    "buffer": (
        "Each rank updates buffers, such as BatchNorm's statistics, from its own batches. "
        "broadcast_parameters makes them equal."
    ),
    "state": "The ranks' optimizers have had different gradients, or one was loaded alone.",
    "object": (
        "It has had different inputs on different ranks. A scheduler that reads a metric, such as "
        "ReduceLROnPlateau, needs the same number on all: all_reduce it first."
    ),
    "value": "Compute it from what all ranks share, or broadcast it.",
}

_Shard = tuple[str, tuple[int, ...]]  # A layout, and this rank's place in it.


class Difference(NamedTuple):
    name: str
    kind: Kind
    sides: dict[str, list[int]]  # The ranks that hold each value, among those that should agree.


class Comparison(NamedTuple):
    differences: list[Difference]
    total: int  # Of the names that were compared.

    @property
    def ranks(self) -> list[int]:
        """Those that differ from the most, or in a tie from the lowest rank."""
        return sorted({rank for each in self.differences for rank in outliers(each.sides.values())})

    def __str__(self) -> str:
        names = list(dict.fromkeys(each.name for each in self.differences))
        lines = [
            f"{len(names)} of {self.total} tensors and settings differ between ranks, on "
            f"{name_ranks(self.ranks)}"
        ]
        for each in self.differences[:_SHOWN]:
            lines.append(f"  {each.name}")
            lines += [f"    {name_ranks(ranks)}: {text}" for text, ranks in each.sides.items()]
        return "\n".join([*lines, _CAUSES[self.differences[0].kind]])


@collective
def check_replicas(call: ModuleCall, targets: Sequence[object], buffers: bool) -> None:
    own = _ignored_by_ddp(targets)
    leaves = [
        leaf
        for leaf in leaves_of_arguments("check_replicas", targets)
        if (buffers or leaf.kind != "buffer")
        and own.isdisjoint((id(leaf.value), id(leaf.parameter)))
    ]
    if (comparison := compare(call, leaves)).differences:
        error = MismatchError(f"check_replicas found that {comparison}", comparison.ranks)
        raise call.comm.raised_by_all(error)


def _ignored_by_ddp(targets: Sequence[object]) -> set[int]:
    """The ids of the tensors that DDP has been told are each rank's own."""
    modules = (m for target in targets if isinstance(target, nn.Module) for m in target.modules())
    return {
        id(entry.tensor)
        for module in modules
        if (ignored := ignored_by_ddp(module))
        for entry in registered(module)
        if not ignored.isdisjoint(entry.names)
    }


def compare(call: ModuleCall, leaves: Sequence[Leaf]) -> Comparison:
    """Return the same comparison on all ranks. While they agree, only a few digests travel."""
    if call.comm.size == 1:
        return Comparison([], len(leaves))
    shards = _shards(leaves)
    outline = _digest(sorted((leaf.name, _outline(leaf.value)) for leaf in leaves))
    reports = call.all_gather((outline, tuple(set(shards))))
    alike = all(theirs == outline for theirs, _ in reports)
    holders = collections.Counter(shard for _, held in reports for shard in held)

    # Under FSDP no other rank has this one's shards, so reading them would be of no use.
    shared = [
        pair for pair in zip(leaves, shards, strict=True) if holders[pair[1]] > 1 or not alike
    ]
    texts = _describe([leaf.value for leaf, _ in shared])
    mine = {
        leaf.name: (leaf.kind, place, text)
        for (leaf, (_, place)), text in zip(shared, texts, strict=True)
    }
    by_shard: dict[_Shard, list[tuple[str, str]]] = {}
    for (leaf, shard), text in zip(shared, texts, strict=True):
        by_shard.setdefault(shard, []).append((leaf.name, text))
    digests = call.all_gather([(shard, _digest(sorted(held))) for shard, held in by_shard.items()])
    distinct = {pair for theirs in digests for pair in theirs}
    if alike and len(distinct) == len(dict(distinct)):
        return Comparison([], len(leaves))

    everyone = dict(zip(call.comm.ranks, call.all_gather(mine), strict=True))
    names = dict.fromkeys(name for theirs in everyone.values() for name in theirs)
    found = [each for name in names for each in _differences(name, everyone, alike)]
    found.sort(key=lambda each: get_args(Kind).index(each.kind))  # Causes before their effects.
    return Comparison(found, len(leaves) if alike else len(names))


def _differences(name: str, everyone: dict[int, dict[str, Any]], alike: bool) -> list[Difference]:
    held = {rank: theirs[name] for rank, theirs in sorted(everyone.items()) if name in theirs}
    kind = next(iter(held.values()))[0]
    if not alike and len(held) < len(everyone):
        sides = group_ranks((rank, "present" if rank in held else "absent") for rank in everyone)
        return [Difference(name, kind, sides)]
    peers = group_ranks((rank, place) for rank, (_, place, _) in held.items())
    compared = (group_ranks((rank, held[rank][2]) for rank in ranks) for ranks in peers.values())
    return [Difference(name, kind, sides) for sides in compared if len(sides) > 1]


def _shards(leaves: Sequence[Leaf]) -> list[_Shard]:
    """For each leaf, a value that two ranks share only if they hold the same part of it."""
    layouts = list(map(_layout, leaves))
    names: dict[Any, list[str]] = {}
    for leaf, layout in zip(leaves, layouts, strict=True):
        names.setdefault(layout, []).append(leaf.name)
    # Meshes have no name that all ranks share, so a layout goes by the leaves that have it.
    shards = {layout: (_digest(sorted(names[layout])), _place(layout)) for layout in names}
    return [shards[layout] for layout in layouts]


def _layout(leaf: Leaf) -> Any:
    """The mesh and placements of a leaf that is spread over ranks; else None."""
    tensor = leaf.value
    if not isinstance(tensor, Tensor):
        return None
    if not is_dtensor(tensor):
        owner = tensor if leaf.parameter is None or tensor.ndim == 0 else leaf.parameter
        tensor = torch_modules.hidden_layout(owner)
    return None if tensor is None else (tensor.device_mesh, tuple(tensor.placements))


def _place(layout: Any) -> tuple[int, ...]:
    if layout is None:
        return ()
    mesh, placements = layout
    pairs = zip(mesh.get_coordinate() or [-1] * mesh.ndim, placements, strict=True)
    return tuple(index for index, placement in pairs if not placement.is_replicate())


def _outline(value: object) -> str:
    if not isinstance(value, Tensor):
        return ""
    if nn.parameter.is_lazy(value) or value.is_nested or torch_modules.hidden_layout(value):
        return dtype_name(value.dtype)
    return f"{dtype_name(value.dtype)}{list(value.shape)}"


def _describe(values: Sequence[Any]) -> list[str]:
    """For each value, a short text that is equal only where the bits are."""
    parts = [plain_parts(value) if isinstance(value, Tensor) else [] for value in values]
    digests = iter(fingerprints([part for own in parts for part in own]))
    texts = []
    for value, own in zip(values, parts, strict=True):
        if isinstance(value, Tensor):
            bits = "".join(next(digests).hex()[:12] for _ in own)
            single = len(own) == 1 and own[0].is_cpu and own[0].numel() == 1
            number = f" = {own[0].item()}" if single else ""
            texts.append(f"{_outline(value)}{number}, fingerprint {bits}")
        elif len(text := repr(value)) > 80:
            texts.append(f"{reprlib.repr(value)}, fingerprint {_digest(text)[:12]}")
        else:
            texts.append(text)
    return texts


def _digest(data: object) -> str:
    return hashlib.blake2b(repr(data).encode(), digest_size=16).hexdigest()
