"""Slurm. Only a step has peers: SLURM_PROCID and SLURM_NTASKS are set in batch scripts too."""

from __future__ import annotations

import re
from itertools import islice

from runtime_manager.errors import ConfigError
from runtime_manager.launchers.base import Environment, Hosts, Launch, Number, token
from runtime_manager.launchers.hostlist import HostList

# The ids from here up stand for the batch script, salloc's shell and adopted ssh sessions.
_FIRST_PSEUDO_STEP = 0xFFFFFFF0


def job_id(env: Environment) -> str | None:
    return env.text("SLURM_JOB_ID", "SLURM_JOBID")


def step_id(env: Environment) -> str | None:
    """The id of the step that `srun` made, if this process is in one."""
    number = env.index("SLURM_STEP_ID", "SLURM_STEPID")
    value = number.peek() if number else None
    return str(value) if value is not None and value < _FIRST_PSEUDO_STEP else None


def in_step(env: Environment) -> bool:
    if env.text("SLURM_STEP_ID", "SLURM_STEPID"):
        return step_id(env) is not None
    return "SLURM_STEP_NUM_TASKS" in env


def read_step(env: Environment) -> Launch | None:
    return _read_task(env) if in_step(env) else None


def read_bare_task(env: Environment) -> Launch | None:
    """A task whose step's variables were dropped, as by a container. A batch script is task 0."""
    rank = env.index("SLURM_PROCID")
    if rank and rank.peek() and not env.text("SLURM_STEP_ID", "SLURM_STEPID"):
        return _read_task(env)
    return None


def _read_task(env: Environment) -> Launch:
    tasks = env.count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    local_rank, node_rank = env.index("SLURM_LOCALID"), env.index("SLURM_NODEID")
    doubt = None
    if tasks and tasks.peek() != 1 and "SLURM_PTY_PORT" in env:
        doubt = (
            f"`srun --pty` started several tasks ({tasks.origin}), and nothing tells whether they "
            "all run this program or it was typed, alone, into the shell of the first"
        )
    hosts, first = None, None
    if nodes := env.text("SLURM_STEP_NODELIST"):
        # Rank 0 need not be on the first host, so that host's first task serves in its place.
        if local_rank and node_rank:
            first = local_rank.peek() == node_rank.peek() == 0

        def candidates() -> HostList | tuple[str, ...]:
            listed = HostList(nodes, "SLURM_STEP_NODELIST")
            return listed if first is None else tuple(islice(listed, 1))

        hosts = Hosts(f"SLURM_STEP_NODELIST={nodes}", candidates)
    return Launch(
        "slurm",
        rank=env.index("SLURM_PROCID"),
        world_size=tasks,
        local_rank=local_rank,
        local_world_size=_tasks_here(env, node_rank),
        node_rank=node_rank,
        num_nodes=env.count("SLURM_STEP_NUM_NODES"),
        doubt=doubt,
        job=token(job_id(env), step_id(env)),
        hosts=hosts,
        on_first_host=first,
    )


def _tasks_here(env: Environment, node_rank: Number | None) -> Number | None:
    text = env.text("SLURM_STEP_TASKS_PER_NODE")
    if text is None or node_rank is None:
        return None
    origin = f"SLURM_STEP_TASKS_PER_NODE={text} at {node_rank.origin}"

    def get() -> int:
        to_skip = node_rank.get()
        for item in text.split(","):
            run = re.fullmatch(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,18})\))?", item.strip())
            if run is None:
                break
            to_skip -= int(run[2] or 1)
            if to_skip < 0:
                return int(run[1])
        raise ConfigError(
            f"{origin} gives no task count: expected a list like 2(x3),1 that covers this node. "
            "Leave both as srun sets them, or set RUNTIME_MANAGER_LOCAL_WORLD_SIZE."
        )

    return Number(origin, get)


def gpus_per_task(env: Environment) -> int | None:
    """How many GPUs each task was given, by `--gpus-per-task` or `--tres-per-task`."""
    if text := env.text("SLURM_GPUS_PER_TASK"):
        counts = re.findall(r"(?:^|[:,])([0-9]{1,9})(?=,|$)", text)  # As in "volta:3,kepler:1".
    else:
        text = env.text("SLURM_TRES_PER_TASK") or ""  # As in "cpu=8,gres/gpu:a100=2".
        counts = re.findall(r"gres[/:]gpu(?::[^,]*)?[:=]([0-9]{1,9})(?=,|$)", text)
    return sum(map(int, counts)) or None


def unused_allocation(env: Environment) -> tuple[str, ...]:
    """Advice for one process that runs alone in an allocation made for several."""
    for size in (env.count("SLURM_NTASKS"), env.count("SLURM_JOB_NUM_NODES")):
        if size and (size.peek() or 1) > 1:
            return (
                f"Slurm's allocation has {size.origin}, but this process was not started by srun "
                "and runs alone. To use all of it, run `srun python ...`.",
            )
    return ()
