"""Clipping by the norm of gradients that may be plain, sharded, or on several meshes."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runtime_manager.comm import Communicator, Group, Signature, communicator_of
from runtime_manager.comm.communicator import EVERY_RANK
from runtime_manager.comm.ops.all_gather import all_gather
from runtime_manager.compat import torch_fsdp, torch_tensors
from runtime_manager.compat.torch_tensors import is_dtensor, local_tensor
from runtime_manager.gradients.synchronization import reraise
from runtime_manager.job.groups import Groups
from runtime_manager.state import wrappers
from runtime_manager.step.models import running

_NAME = "clip_grad_norm_"


class _Holder(NamedTuple):
    """Stands for a parameter in torch's clipping, which cannot mix DTensors with other tensors."""

    grad: Tensor


def clip_grad_norm_(
    groups: Groups, target: nn.Module | Tensor | Iterable[Tensor], max_norm: float, norm_type: float
) -> Tensor:
    try:
        parameters = _parameters(target)
    except (TypeError, ValueError) as error:
        communicator_of(groups.world).run(_NAME, reraise, error)
    shards = torch_fsdp.fsdp_shards()  # After a forward, a module may show whole copies.
    parameters = list(dict.fromkeys(shards.get(each, each) for each in parameters))
    ignored = _ignored(parameters)
    own = {id(each) for several in ignored.values() for each in several}
    by_groups: dict[tuple[Group, ...], list[Tensor]] = {}
    for parameter in (each for each in parameters if id(each) not in own):
        by_groups.setdefault(_sharded_over(groups, parameter), []).append(parameter)
    involved = list(dict.fromkeys(group for several in (*by_groups, ignored) for group in several))

    # Each group's call is inside the next one's, so that a bad argument reaches the whole mesh.
    check = functools.partial(_check, max_norm, norm_type)
    if not involved:
        return _clip(None, by_groups, ignored, *check())
    *inner, outer = map(communicator_of, involved)
    for comm in inner:
        check = functools.partial(comm.run, _NAME, _agree, check)
    return outer.run(_NAME, lambda comm: _clip(comm, by_groups, ignored, *_agree(comm, check)))


def _parameters(target: Any) -> list[Tensor]:
    if isinstance(target, nn.Module):
        wrappers.refuse_unsupported(target)
        return list(target.parameters())
    given = (
        [target] if isinstance(target, Tensor) or not isinstance(target, Iterable) else [*target]
    )
    for item in given:
        if not isinstance(item, Tensor):
            raise TypeError(f"{_NAME} takes a module or parameters, not a {type(item).__name__}.")
        wrappers.refuse_hidden_shard(item)
    if not given and isinstance(target, Iterator):
        warnings.warn(f"{_NAME} got an iterator that is used up, and clips nothing.", stacklevel=4)
    return given


def _ignored(parameters: list[Tensor]) -> dict[Group, list[Tensor]]:
    """Those that a wrapper leaves to each rank, such as experts, by the wrapper's group.

    They count only beside parameters that it averages, which all its ranks must scale alike.
    """
    found: dict[Group, list[Tensor]] = {}
    for model in (each for each in running() if each.ignores_any and each.comm.size > 1):
        named, ids = model.parameters(), set(map(id, parameters))
        given = {name: each for name, each in named.items() if id(each) in ids}
        own = [p for name, p in given.items() if name in model.ignored and not is_dtensor(p)]
        if given.keys() - model.ignored and (own or not model.ignored):
            found.setdefault(model.group, []).extend(own)
    return found


def _sharded_over(groups: Groups, parameter: Any) -> tuple[Group, ...]:
    """The groups whose members each hold another part of this parameter's gradient."""
    tensor = parameter if parameter.grad is None else parameter.grad
    if not is_dtensor(tensor):
        return ()
    mesh = tensor.device_mesh
    found = (groups.find(mesh.get_group(dim)) for dim in torch_tensors.sharded_dims(tensor))
    return tuple(group for group in found if group is not None)


def _check(max_norm: Any, norm_type: Any) -> tuple[float, float]:
    if not isinstance(max_norm, numbers.Real | Tensor):
        raise TypeError(f"max_norm must be a number, not {max_norm!r}.")
    limit, order = float(max_norm), float(norm_type)  # As in torch, "inf" is a norm_type.
    if not limit >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}.")
    if not 0 < order <= math.inf:
        raise ValueError(f"norm_type must be above 0, not {norm_type}.")
    return limit, order


def _agree(comm: Communicator, check: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    limit, order = check()
    comm.exchange(Signature(f"{_NAME}(max_norm={limit}, norm_type={order})"))
    return limit, order


@torch.no_grad()
def _clip(
    entered: Communicator | None,
    by_groups: dict[tuple[Group, ...], list[Tensor]],
    ignored: dict[Group, list[Tensor]],
    limit: float,
    order: float,
) -> Tensor:
    """`entered` is the communicator in whose call this runs."""

    def gather(group: Group, row: Tensor) -> Tensor:
        args = _NAME, row[None], 0, 0, EVERY_RANK
        comm = communicator_of(group)
        rows: Tensor = (
            all_gather(comm, *args) if comm is entered else comm.run(_NAME, all_gather, *args)
        )
        return rows

    norms = []
    for sharded_over, parameters in by_groups.items():
        norm = _local_norm(parameters, order)
        for group in sharded_over:
            norm = torch.linalg.vector_norm(gather(group, norm), order)
        norms.append(norm)
    for group, parameters in ignored.items():
        row = [_local_norm([each], order).to(norms[0]) for each in parameters]
        rows = gather(group, torch.stack(row or [torch.zeros_like(norms[0])])).sort(0).values
        # Equal norms are of replicas that the user has averaged by hand, which count once.
        distinct = torch.cat([rows[:1], rows[1:].masked_fill(rows[1:] == rows[:-1], 0)])
        norms.append(torch.linalg.vector_norm(distinct, order))
    total = norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms, order)
    grads = (p.grad for several in (*by_groups.values(), *ignored.values()) for p in several)
    holders: list[Any] = [_Holder(local_tensor(grad)) for grad in grads if grad is not None]
    nn.utils.clip_grads_with_norm_(holders, limit, total)
    return total


def _local_norm(parameters: list[Tensor], order: float) -> Tensor:
    """The norm of this rank's parts, in a dtype and on a device that even empty shards agree on."""
    dtypes = {parameter.dtype.to_real() for parameter in parameters}
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    terms = [torch.zeros((), dtype=dtype, device=local_tensor(parameters[0]).device)]
    for grad in (parameter.grad for parameter in parameters if parameter.grad is not None):
        if (part := local_tensor(torch_tensors.summed(grad))).numel():
            # A norm in float16 overflows at 65,504, and one in bfloat16 has three digits.
            narrow = part.itemsize < 4
            terms.append(torch.linalg.vector_norm(part, order, dtype=dtype) if narrow else part)
    norm: Tensor = nn.utils.get_total_norm(terms, order)
    return norm
