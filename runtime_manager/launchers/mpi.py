"""The MPI launchers. None of them sets an address: that comes from the allocation, if any."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from runtime_manager.launchers import allocation, slurm
from runtime_manager.launchers.base import Environment, Launch, token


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


def launcher_process(markers: Iterable[str]) -> str:
    """Name the process that started this host's ranks, for launchers that give no job id.

    It is the nearest ancestor without the ranks' variables. The parent will not do, since each
    rank may have a wrapper script of its own.
    """
    import psutil  # Late: a single process never needs it.

    process = psutil.Process()
    with suppress(psutil.Error):  # The system may hide other users' processes.
        while process := process.parent():
            # A setuid wrapper, as container runtimes have, is not the launcher, and cannot be read.
            with suppress(psutil.AccessDenied):
                if process.environ().keys().isdisjoint(markers):
                    # Containers may share pids. Counted from the boot, which no clock step changes.
                    return f"pid{process.pid}@{process.create_time() - psutil.boot_time():.2f}"
    return f"pid{os.getppid()}"
