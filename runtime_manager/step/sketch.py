"""A random projection of each parameter, by which ranks tell how far their replicas are apart.

Two replicas' projections differ by about the norm of their difference. A hash would be no dearer,
but could not tell rounding from a fault.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from runtime_manager.state.leaves import plain_parts

_COLUMNS = 1024
_FEWEST_ROWS = 8  # The projections of fewer rows would say too little about the norm.
_ROWS_AT_ONCE = 1 << 14  # In half precision they are converted, which then takes 64 MiB.
_DEVIATIONS = 8  # Rounding errors add up as a random walk, which does not stray so far.
_OWN_ROUNDINGS = 9  # Those of the projection itself.

# For each name: the projection, the parameter's norm, and the `eps` of its dtype.
Projections = dict[str, tuple[float, float, float]]


class Sketch:
    """The parameters as they are now. Making one does not wait for a device; reading it does."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._sizes = {name: each.numel() for name, each in parameters.items()}
        self._dtypes = {name: each.dtype for name, each in parameters.items()}
        by_device: dict[torch.device, list[tuple[str, Tensor]]] = {}
        with torch.no_grad():
            for name, parameter in parameters.items():
                by_device.setdefault(parameter.device, []).append((name, parameter))
            self._copies = [_Copy(device, named) for device, named in by_device.items()]

    @property
    def is_ready(self) -> bool:
        return all(copy.event is None or copy.event.query() for copy in self._copies)

    @functools.cached_property
    def digest(self) -> bytes:
        hasher = hashlib.blake2b(digest_size=8)
        for copy in self._copies:
            hasher.update(_project(copy.read(), copy.starts).tobytes())
        return hasher.digest()

    def projections(self) -> Projections:
        values, squares = dict.fromkeys(self._sizes, 0.0), dict.fromkeys(self._sizes, 0.0)
        for copy in self._copies:
            rows = copy.read()
            with np.errstate(all="ignore"):
                sums = _project(rows, copy.starts), np.add.reduceat(rows * rows, copy.starts)
            for name, value, square in zip(copy.names, *sums, strict=True):
                values[name] += float(value)
                squares[name] += float(square)
        # A bias near zero is rounded as its updates are, which go by the size of the other weights.
        mean = sum(filter(math.isfinite, squares.values())) / (sum(self._sizes.values()) or 1)
        norms = {name: math.sqrt(max(squares[name], mean * n)) for name, n in self._sizes.items()}
        return {name: (values[name], norms[name], _eps(self._dtypes[name])) for name in values}


def common_digests(of_each_rank: Sequence[Iterable[bytes]]) -> set[bytes]:
    return set(of_each_rank[0]).intersection(*of_each_rank[1:])


def apart(first: Projections, second: Projections, updates: int, *, finely: bool) -> list[str]:
    """The names whose values are further apart than the rounding in so many updates explains.

    Rounding in half precision hides most faults. With `finely`, only that of float32 counts.
    """
    roundings = _DEVIATIONS * math.sqrt(updates + _OWN_ROUNDINGS)

    def differs(name: str) -> bool:
        (one, norm, eps), (other, other_norm, _) = first[name], second[name]
        limit = (
            roundings * max(norm, other_norm) * (min(eps, _eps(torch.float32)) if finely else eps)
        )
        return math.isfinite(one) != math.isfinite(other) or abs(one - other) > limit

    return [name for name in first if name in second and differs(name)]


def _eps(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


class _Copy:
    """One device's parameters, shortened there and then on their way to the host."""

    def __init__(self, device: torch.device, named: list[tuple[str, Tensor]]) -> None:
        with torch.autocast(device.type, enabled=False):
            pieces = [(name, piece) for name, each in named for piece in _shorten(each)]
        self.names = [name for name, _ in pieces]
        self.starts = np.cumsum([0, *(piece.numel() for _, piece in pieces)])[:-1]
        joined = torch.cat([piece for _, piece in pieces]) if pieces else torch.empty(0)
        self._rows = joined.to("cpu", non_blocking=True)
        self.event = (
            None if joined.is_cpu else torch.accelerator.current_stream(device).record_event()
        )

    def read(self) -> np.ndarray:
        if self.event is not None and not self.event.query():
            self.event.synchronize()
        return np.asarray(self._rows.numpy(), np.float64)


def _shorten(parameter: Tensor) -> Iterator[Tensor]:
    """The projection of each row of `_COLUMNS` elements, and then the elements that are left."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    for part in [parameter] if is_plain else plain_parts(parameter):
        values = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
        rows, rest = divmod(values.numel(), _COLUMNS)
        if rows >= _FEWEST_ROWS:
            whole = values.flatten()[:-rest] if rest else values
            matrix = whole.reshape(rows, _COLUMNS)
            for block in matrix.split(_ROWS_AT_ONCE) if rows > _ROWS_AT_ONCE else [matrix]:
                widened = _widen(block)
                yield torch.mv(widened, _column_keys(widened.device, widened.dtype))
            if rest:
                yield _widen(values.flatten()[-rest:])
        elif rows or rest:
            yield _widen(values.flatten())


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _project(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):  # Weights that are not finite are for `check_finite`.
        return np.asarray(np.add.reduceat(rows * _keys(len(rows)), starts))


@functools.lru_cache(maxsize=4)
def _keys(count: int) -> np.ndarray:
    """Random signs and sizes. With one size, two equal changes would cancel half of the time."""
    random = np.random.RandomState(0)
    return np.asarray(random.choice([-1.0, 1.0], count) * random.uniform(0.5, 1.5, count))


@functools.cache
def _column_keys(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(_keys(_COLUMNS)).to(dtype).to(device, non_blocking=True)
