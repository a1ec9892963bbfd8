"""Which launcher started this process. They nest, and the innermost one decides."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from runtime_manager.errors import ConfigError
from runtime_manager.launchers import mpi, plain, sagemaker, slurm
from runtime_manager.launchers.base import Environment, Launch

Reader = Callable[[Environment], Launch | None]

# These start processes on their own host only, so nothing else runs inside them.
_INNERMOST: tuple[Reader, ...] = (plain.read_torchrun, plain.read_launch, plain.read_deepspeed)
# Each comes before those whose variables it also sets.
_CLUSTER: tuple[Reader, ...] = (
    mpi.read_jsrun,
    mpi.read_openmpi,
    mpi.read_mvapich,
    mpi.read_pals,
    mpi.read_hydra,
    slurm.read_step,
)
# Beside a cluster launcher these may be inside it, or left over from the script around it.
_LOOSE: tuple[Reader, ...] = (plain.read_kubeflow, sagemaker.read_sagemaker, plain.read_variables)
# These count only where nothing else speaks.
_REMNANTS: tuple[Reader, ...] = (slurm.read_bare_task, mpi.read_bare_size)

# As in PET_NNODES, SLURM_JOB_NUM_NODES, SM_HOST_COUNT, or a script's own NNODES.
_HOST_COUNT = re.compile(
    r"(\w+_)?(NNODES|NUM_NODES|NUM_MACHINES|NODE_COUNT|HOST_COUNT)|GROUP_WORLD_SIZE", re.IGNORECASE
)


def launcher_variables(environ: Mapping[str, str]) -> set[str]:
    """The names of the launchers' variables that identity, the device or the endpoint go by."""
    env = Environment(environ)
    for read in (*_INNERMOST, *_CLUSTER, *_LOOSE, *_REMNANTS):
        read(env)
    slurm.unused_allocation(env)
    slurm.gpus_per_task(env)
    return {*env.asked, "MASTER_ADDR", "MASTER_PORT", *filter(_HOST_COUNT.fullmatch, environ)}


def detect(environ: Mapping[str, str], world_size: int | None = None) -> Launch:
    """Return what the innermost launcher tells; its name is "none" if there is no launcher.

    `world_size`, if a higher source gave one, settles a conflict between two launchers.
    """
    env = Environment(environ)
    if launch := _first(_INNERMOST, env):
        return launch
    cluster, loose = _first(_CLUSTER, env), _first(_LOOSE, env)
    if cluster and loose and loose.plain:
        return _choose(cluster, loose, world_size)
    launch = cluster or loose or Launch("none")
    if launch.name == "none" and world_size is None:
        return _first(_REMNANTS, env) or replace(launch, hints=slurm.unused_allocation(env))
    return launch


def suggests_several_hosts(environ: Mapping[str, str]) -> bool:
    """Whether any launcher or scheduler around this process speaks of a second host."""
    env = Environment(environ)
    launches = filter(None, (read(env) for read in (*_INNERMOST, *_CLUSTER, *_LOOSE)))
    counts = (env.text(name) or "" for name in environ if _HOST_COUNT.fullmatch(name))
    return any(map(_spans_hosts, launches)) or any(map(_exceeds_one, counts))


def _exceeds_one(count: str) -> bool:
    found = re.fullmatch(r"(?:[0-9]+:)?([0-9]{1,18})", count)  # An elastic job has MIN:MAX.
    return found is not None and int(found[1]) > 1


def _spans_hosts(launch: Launch) -> bool:
    numbers = (launch.node_rank, launch.local_world_size, launch.world_size)
    node_rank, here, world = (number.peek() if number else None for number in numbers)
    if launch.name == "sagemaker":
        here = 1
    return bool(node_rank or (here and world and here < world))


def _first(readers: Iterable[Reader], env: Environment) -> Launch | None:
    return next(filter(None, (read(env) for read in readers)), None)


def _is_extra_process(cluster: Launch, loose: Launch) -> bool:
    """Whether LOCAL_RANK is beyond the tasks of this host, as in a child of Lightning's."""
    slot = loose.local_rank.peek() if loose.local_rank else None
    tasks = cluster.local_world_size.peek() if cluster.local_world_size else None
    return loose.node_rank is not None and slot is not None and tasks is not None and slot >= tasks


def _choose(cluster: Launch, loose: Launch, world_size: int | None) -> Launch:
    outer, inner = cluster.world_size, loose.world_size
    if world_size is not None:
        fits = inner.peek() == world_size if inner else loose.local_rank is not None
        return loose if fits and outer and outer.peek() != world_size else cluster
    if inner is None or loose.rank is None:
        if inner and outer and inner.peek() != outer.peek():
            if _is_extra_process(cluster, loose):
                return loose  # It must not pass for the task that started it.
            hint = f"{inner.origin} has no RANK beside it, so {outer.origin} decides."
            return replace(cluster, hints=(hint,))
        return cluster
    if outer is None or cluster.doubt or inner.get() > outer.get():
        return loose  # something started more processes inside each task
    if inner.get() == outer.get():
        return cluster  # a copy, and stale if the batch script made it
    raise ConfigError(
        f"Two launchers disagree: {cluster.name} gives {outer.origin}, but {loose.rank.origin} and "
        f"{inner.origin} describe a smaller job. If those are left over, unset RANK and "
        "WORLD_SIZE; if they are meant, set RUNTIME_MANAGER_RANK and RUNTIME_MANAGER_WORLD_SIZE."
    )
