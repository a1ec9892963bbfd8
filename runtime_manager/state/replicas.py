"""Comparing what should be the same on all ranks, bit for bit."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast, get_args

from torch import Tensor

from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.errors import group_ranks, name_ranks, outliers
from runtime_manager.state.fingerprints import describe_values, digest, outline_of
from runtime_manager.state.leaves import Kind, Leaf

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


class _Held(NamedTuple):
    """What one rank has under a name."""

    kind: Kind
    outline: str
    place: tuple[int, ...]
    text: str
    number: str  # Only to show, since a device would have to be waited for.


class Difference(NamedTuple):
    name: str
    kind: Kind
    sides: dict[str, list[int]]  # The ranks that hold each value, among those that should agree.

    @property
    def is_tie(self) -> bool:
        *_, second, largest = sorted(map(len, self.sides.values()))
        return second == largest


class Comparison(NamedTuple):
    differences: list[Difference]
    total: int  # Of the names that were compared.

    @property
    def ranks(self) -> list[int]:
        """Those that differ from the most, or in a tie from the lowest rank."""
        blamed: set[int] = set()
        # A tie, as between the two holders of a shard, goes against a rank that is blamed already.
        for each in sorted(self.differences, key=lambda each: each.is_tie):
            blamed.update(
                outliers(sorted(each.sides.values(), key=lambda side: bool(blamed & {*side})))
            )
        return sorted(blamed)

    def __str__(self) -> str:
        names = list(dict.fromkeys(each.name for each in self.differences))
        who = f"{name_ranks(self.ranks)} {'differs' if len(self.ranks) == 1 else 'differ'}"
        lines = [f"{who} in {len(names)} of {self.total} tensors and settings"]
        for each in self.differences[:_SHOWN]:
            lines.append(f"  {each.name}")
            lines += [f"    {name_ranks(ranks)}: {text}" for text, ranks in each.sides.items()]
        return "\n".join([*lines, _CAUSES[self.differences[0].kind]])


def compare(
    leaves: Sequence[Leaf], ranks: Sequence[int], all_gather: Callable[[Any], list[Any]]
) -> Comparison:
    """Return the same comparison on all ranks. While they agree, only a few digests travel."""
    if len(ranks) == 1:
        return Comparison([], len(leaves))
    shards = _shards(leaves)
    outline = digest(sorted((leaf.name, outline_of(leaf.value)) for leaf in leaves))
    tensors = (leaf for leaf in leaves if isinstance(leaf.value, Tensor))
    on_cpu = digest(sorted(leaf.name for leaf in tensors if leaf.value.is_cpu))
    outlines, placings, held = zip(*all_gather((outline, on_cpu, tuple(set(shards)))), strict=True)
    alike = len(set(outlines)) == 1
    holders = collections.Counter(shard for theirs in held for shard in theirs)

    # Under FSDP no other rank has this one's shards, so reading them would be of no use.
    shared = [
        pair for pair in zip(leaves, shards, strict=True) if holders[pair[1]] > 1 or not alike
    ]
    texts = describe_values([leaf.value for leaf, _ in shared], len(set(placings)) == 1)
    by_shard: dict[_Shard, list[tuple[str, str]]] = {}
    for (leaf, shard), text in zip(shared, texts, strict=True):
        by_shard.setdefault(shard, []).append((leaf.name, text))
    digests = all_gather([(shard, digest(sorted(each))) for shard, each in by_shard.items()])
    distinct = {pair for theirs in digests for pair in theirs}
    if alike and len(distinct) == len(dict(distinct)):
        return Comparison([], len(leaves))

    mine = {
        leaf.name: _Held(leaf.kind, outline_of(leaf.value), place, text, _number(leaf.value))[:]
        for (leaf, (_, place)), text in zip(shared, texts, strict=True)
    }
    everyone = dict(zip(ranks, all_gather(mine), strict=True))
    names = dict.fromkeys(name for theirs in everyone.values() for name in theirs)
    found = [each for name in names for each in _differences(name, everyone, alike)]
    found.sort(key=lambda each: get_args(Kind).index(each.kind))  # Causes before their effects.
    return Comparison(found, len(leaves) if alike else len(names))


def _differences(name: str, everyone: dict[int, dict[str, Any]], alike: bool) -> list[Difference]:
    held = {r: _Held(*theirs[name]) for r, theirs in sorted(everyone.items()) if name in theirs}
    kind = next(iter(held.values())).kind
    if not alike:
        outlines = {rank: each.outline or "a plain value" for rank, each in held.items()}
        if len(sides := group_ranks((r, outlines.get(r, "absent")) for r in sorted(everyone))) > 1:
            return [Difference(name, kind, sides)]
    found = []
    for peers in group_ranks((rank, each.place) for rank, each in held.items()).values():
        if len(sides := group_ranks((rank, held[rank].text) for rank in peers)) > 1:
            shown = {held[ranks[0]].number + text: ranks for text, ranks in sides.items()}
            found.append(Difference(name, kind, shown))
    return found


def _shards(leaves: Sequence[Leaf]) -> list[_Shard]:
    """For each leaf, a value that two ranks share only if they hold the same part of it."""
    layouts = list(map(_layout, leaves))
    names: dict[Any, list[str]] = {}
    for leaf, layout in zip(leaves, layouts, strict=True):
        names.setdefault(layout, []).append(leaf.name)
    # Meshes have no name that all ranks share, so a layout goes by the leaves that have it.
    shards = {layout: (digest(sorted(names[layout])), place_in(layout)) for layout in names}
    return [shards[layout] for layout in layouts]


def _layout(leaf: Leaf) -> Any:
    """The mesh and placements of a leaf that is spread over ranks; else None."""
    tensor = leaf.value
    if not isinstance(tensor, Tensor):
        return None
    if not is_dtensor(tensor):
        owner = tensor if leaf.parameter is None or tensor.ndim == 0 else leaf.parameter
        tensor = owner if is_dtensor(owner) else torch_ddp.hidden_layout(owner)
    return None if tensor is None else layout_of(tensor)


def layout_of(dtensor: Any) -> tuple[Any, tuple[Any, ...]]:
    return dtensor.device_mesh, tuple(dtensor.placements)


def place_in(layout: Any) -> tuple[int, ...]:
    if layout is None:
        return ()
    mesh, placements = layout
    pairs = zip(mesh.get_coordinate() or [-1] * mesh.ndim, placements, strict=True)
    return tuple(index for index, placement in pairs if not placement.is_replicate())


def _number(value: object) -> str:
    single = isinstance(value, Tensor) and is_plain(value) and value.is_cpu and value.numel() == 1
    return f"{cast(Tensor, value).item()}, " if single else ""
