"""Fit named mesh dimensions to a world size."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping

from runtime_manager.errors import ConfigError

_SUGGESTIONS = 6
_CANDIDATES = 10_000  # bounds the search for a large world with many dimensions


def mesh_shape(sizes: Mapping[str, int], world_size: int) -> dict[str, int]:
    """Return `sizes` with its -1, if any, replaced so that the mesh holds every rank once."""
    if not sizes:
        raise ConfigError("A mesh needs named dimensions, as in device_mesh(dp=-1, tp=2).")
    for name, size in sizes.items():
        if not _is_size(size):
            raise ConfigError(
                f"Mesh dimension {name}={size!r} must be a positive integer, or -1 for the rest."
            )
    shape = {name: int(size) for name, size in sizes.items()}
    free = [name for name, size in shape.items() if size == -1]
    fixed = math.prod(size for size in shape.values() if size != -1)
    if len(free) == 1 and world_size % fixed == 0:
        return {**shape, free[0]: world_size // fixed}
    if not free and fixed == world_size:
        return shape

    if len(free) > 1:
        problem = "has more than one size of -1"
    else:
        needs = f"a multiple of {fixed}" if free else fixed
        problem = f"needs a world size of {needs}"
    fits = ", ".join(_show(fit) for fit in _nearest_fits(shape, world_size))
    raise ConfigError(
        f"The mesh {_show(shape)} {problem}, and the world size is {world_size}. "
        f"Sizes that fit: {fits}."
    )


def _is_size(size: object) -> bool:
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        return False
    return int(size) == -1 or int(size) > 0


def _show(shape: Mapping[str, int]) -> str:
    return "(" + ", ".join(f"{name}={size}" for name, size in shape.items()) + ")"


def _nearest_fits(shape: Mapping[str, int], world_size: int) -> list[dict[str, int]]:
    def distance(fit: tuple[int, ...]) -> float:
        pairs = zip(fit, shape.values(), strict=True)
        return sum(abs(math.log(size) - math.log(asked)) for size, asked in pairs if asked != -1)

    fits = sorted(itertools.islice(_factorings(world_size, len(shape)), _CANDIDATES), key=distance)
    return [dict(zip(shape, fit, strict=True)) for fit in fits[:_SUGGESTIONS]]


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in range(number, 0, -1):
        if number % first == 0:
            for rest in _factorings(number // first, count - 1):
                yield (first, *rest)
