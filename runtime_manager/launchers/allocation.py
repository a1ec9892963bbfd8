"""The scheduler's job around an MPI launcher, which gives no address of its own."""

from __future__ import annotations

from pathlib import Path

from runtime_manager.errors import ConfigError
from runtime_manager.launchers import slurm
from runtime_manager.launchers.base import Environment, Hosts
from runtime_manager.launchers.hostlist import HostList


def job_id(env: Environment) -> str | None:
    return slurm.job_id(env) or env.text("PBS_JOBID", "LSB_JOBID")


def hosts(env: Environment, *, launch_node_first: bool = False) -> Hosts | None:
    """All the job's hosts, since rank 0 may be on any of them."""
    for name in ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "PBS_NODEFILE", "LSB_DJOB_RANKFILE"):
        if text := env.text(name):
            break
    else:
        return None
    if name.startswith("SLURM"):
        return Hosts(f"{name}={text}", lambda: HostList(text, name))
    return Hosts(f"{name}={text}", lambda: _read_node_file(name, text, launch_node_first))


def _read_node_file(name: str, path: str, launch_node_first: bool) -> tuple[str, ...]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"{name}={path!r} cannot be read on this host ({error}). "
            "Set MASTER_ADDR to the host of rank 0, for all ranks."
        ) from None
    names = [line.split()[0] for line in lines if line.strip()]
    if launch_node_first:
        names = names[1:] or names
    return tuple(dict.fromkeys(names))
