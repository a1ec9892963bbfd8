"""The MPI launchers. None of them sets an address: that comes from the allocation, if any."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from runtime_manager.launchers import allocation, slurm
from runtime_manager.launchers.base import Environment, Launch, token

_IDENTITY = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")

VARIABLES = frozenset(
    {
        *(f"OMPI_COMM_WORLD_{name}" for name in _IDENTITY),
        *(f"MV2_COMM_WORLD_{name}" for name in _IDENTITY),
        *(f"JSM_NAMESPACE_{name}" for name in _IDENTITY),
        *(f"PMI_{name}" for name in _IDENTITY),
        *("OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"),
        *("PMI_ID", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"),
        *("PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_NODEID", "PALS_APID"),
    }
)


def _read_prefixed(
    env: Environment,
    name: str,
    prefix: str,
    launch_id: str | None = None,
    node_label: str | None = None,
) -> Launch | None:
    if f"{prefix}_RANK" not in env and f"{prefix}_SIZE" not in env:
        return None
    return Launch(
        name,
        rank=env.index(f"{prefix}_RANK"),
        world_size=env.count(f"{prefix}_SIZE"),
        local_rank=env.index(f"{prefix}_LOCAL_RANK"),
        local_world_size=env.count(f"{prefix}_LOCAL_SIZE"),
        node_label=node_label,
        job=token(allocation.job_id(env), launch_id),
        markers=() if launch_id else (f"{prefix}_RANK",),
        hosts=allocation.hosts(env, launch_node_first=name == "jsrun"),
    )


def read_jsrun(env: Environment) -> Launch | None:
    return _read_prefixed(env, "jsrun", "JSM_NAMESPACE", env.text("PMIX_NAMESPACE"))


def read_openmpi(env: Environment) -> Launch | None:
    # No step id in the token: ranks on mpirun's own node have none, and the others do.
    launch_id = env.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    label = env.text("PMIX_SERVER_TMPDIR")
    return _read_prefixed(env, "openmpi", "OMPI_COMM_WORLD", launch_id, label)


def read_mvapich(env: Environment) -> Launch | None:
    return _read_prefixed(env, "mvapich", "MV2_COMM_WORLD")


def read_pals(env: Environment) -> Launch | None:
    # On Cray systems srun imitates these variables, and its own tell more.
    if "PALS_RANKID" not in env or slurm.in_step(env):
        return None
    return Launch(
        "pals",
        rank=env.index("PALS_RANKID"),
        world_size=env.count("PMI_SIZE", "WORLD_SIZE"),
        local_rank=env.index("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
        local_world_size=env.count("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
        node_rank=env.index("PALS_NODEID"),
        job=token(allocation.job_id(env), env.text("PALS_APID")),
        hosts=allocation.hosts(env),
    )


def read_hydra(env: Environment) -> Launch | None:
    """MPICH's and Intel MPI's mpiexec."""
    if "PMI_RANK" not in env and "PMI_ID" not in env:
        return None
    if "MPI_LOCALRANKID" not in env and slurm.in_step(env):
        return None  # `srun --mpi=pmi2` sets PMI_RANK too
    return Launch(
        "hydra",
        rank=env.index("PMI_RANK", "PMI_ID"),
        world_size=env.count("PMI_SIZE", "WORLD_SIZE"),
        local_rank=env.index("MPI_LOCALRANKID"),
        local_world_size=env.count("MPI_LOCALNRANKS"),
        node_label=env.text("MPIR_CVAR_CH3_INTERFACE_HOSTNAME"),
        # Under Slurm, one step starts all the proxies of a launch.
        job=token(allocation.job_id(env), slurm.step_id(env)),
        markers=("PMI_RANK", "PMI_ID"),
        hosts=allocation.hosts(env),
    )


def read_bare_size(env: Environment) -> Launch | None:
    """Half an identity, which must not pass for one process."""
    size = env.count("PMI_SIZE")
    return Launch("hydra", world_size=size) if size else None


def launcher_process(markers: Iterable[str], proc: Path = Path("/proc")) -> str:
    """Name the process that started this host's ranks, for launchers that give no job id.

    It is the nearest ancestor without the ranks' variables. The parent will not do, since each
    rank may have a wrapper script of its own.
    """
    prefixes = tuple(f"{name}=".encode() for name in markers)
    pid = os.getppid()
    while pid > 0:
        try:
            # The fields after the command's name, which may itself hold spaces and brackets.
            stat = (proc / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            break
        try:
            variables = (proc / f"{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            pass  # a setuid wrapper, as container runtimes have; the launcher runs as this user
        else:
            if not any(variable.startswith(prefixes) for variable in variables):
                return f"pid{pid}@{int(stat[19])}"
        pid = int(stat[1])
    return f"pid{os.getppid()}"
