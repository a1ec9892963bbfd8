"""Where the ranks meet, and which of them waits there for the others."""

from __future__ import annotations

import hashlib
import ipaddress
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from runtime_manager.cluster.model import Topology
from runtime_manager.cluster.resolution import is_whole_job
from runtime_manager.config import RuntimeConfig, split_init_method
from runtime_manager.config.variables import parse_variable
from runtime_manager.errors import ConfigError
from runtime_manager.launchers import Environment, Launch, detect, launcher_process, token

LOOPBACK = "127.0.0.1"
_LOOPBACK_NAMES = ("localhost", "localhost.", "localhost.localdomain", "ip6-localhost")
_TORCH_PORT = 29500
# Below the kernel's ephemeral range, Kubernetes' node ports and torch's own defaults.
_DERIVED_PORTS = range(20000, 29000)
_CANDIDATES = 8


@dataclass(frozen=True)
class Endpoint:
    """Where the job's store is: in `file`, or on one of `ports` on one of `hosts`."""

    file: str | None
    hosts: Iterable[str]
    """Likeliest first. It can be iterated again, and may be far too long to list."""
    ports: tuple[int, ...]
    """The server binds the first that is free, and clients try them all."""
    serves: bool
    """This process must host the store."""
    leads: bool
    """This process leads the rendezvous. Exactly one of a job does."""
    loopback: bool
    """Listen on loopback only: on the one address in `hosts`, if this process serves."""
    job: str
    """The same on all ranks, and different for other jobs; empty if nothing tells."""
    origin: str
    """What gave the address, in words for errors and `describe`."""


def find_endpoint(
    config: RuntimeConfig, environ: Mapping[str, str], topology: Topology
) -> Endpoint:
    """Find where to meet. `config` is the effective one."""
    env = Environment(environ)
    launch = _own_launch(environ, topology)
    parent = launcher_process(launch.markers) if launch.markers and topology.one_host else None
    job = token(launch.name, launch.job, parent) if launch.job or parent else ""
    leads = topology.rank == 0

    method, _ = split_init_method(config)
    _check_one_place(config, method)
    if method.startswith("file://"):
        path = method.removeprefix("file://")
        origin = f"init_method={method}"
        return Endpoint(path, (), (), False, leads, topology.one_host, job, origin)
    if method.startswith("tcp://"):
        url = urlsplit(method)
        host, port, origins = url.hostname, url.port, [f"init_method={method}"]
    else:
        host, port, origins = _given(config, env)

    # The agent holds its port on rank 0's host, by whatever name the user calls that host.
    agent = launch.agent_store and str(port) == env.text("MASTER_PORT")
    # torch listens everywhere, so in a job of several hosts the first one may say "localhost".
    says_loopback = host is not None and is_loopback(host)
    loopback = topology.one_host or (says_loopback and not topology.several_hosts)
    hosts: Iterable[str]
    if host is not None and (agent or not loopback):
        hosts = (host,)
    elif topology.one_host or host is not None:
        literal = host is not None and says_loopback and host.lower() not in _LOOPBACK_NAMES
        hosts = (host if host and literal else LOOPBACK,)
        if topology.one_host and not literal:
            origins.append("loopback, as all ranks are on one host")
    else:
        hosts = launch.hosts.get() if launch.hosts else ()
        if launch.hosts is None or next(iter(hosts), None) is None:
            raise _no_address(topology)
        origins.insert(0, launch.hosts.origin)
    if host is None and launch.on_first_host is not None:
        leads = launch.on_first_host

    if port is not None:
        ports: tuple[int, ...] = (port,)
    else:
        ports = _derive_ports(job) if job else (_TORCH_PORT,)
        origins.append(f"a port derived from the job {job}" if job else "the default port")
    serves = leads and not agent
    return Endpoint(None, hosts, ports, serves, leads, loopback, job, ", ".join(origins))


def _own_launch(environ: Mapping[str, str], topology: Topology) -> Launch:
    """The launcher's data, without what would be wrong if its job is not the resolved one."""
    launch = detect(environ, topology.world_size)
    if launch.name != topology.launcher:
        launch = detect(environ)  # the world size came from this launcher, and settled nothing
    if is_whole_job(launch, topology.world_size):
        return launch
    return Launch(launch.name, agent_store=launch.agent_store)


def _given(config: RuntimeConfig, env: Environment) -> tuple[str | None, int | None, list[str]]:
    values, origins = {}, []
    for field in ("master_addr", "master_port"):
        name = field.upper()
        if (value := getattr(config, field)) is not None:
            values[field] = value
            origins.append(f"{field}={value}")
        elif text := env.text(name):
            values[field] = parse_variable(field, name, text)
            origins.append(f"{name}={text}")
    return values.get("master_addr"), values.get("master_port"), origins


def _check_one_place(config: RuntimeConfig, method: str) -> None:
    if method == "env://":
        return
    url = urlsplit(method)
    address = config.master_addr and config.master_addr.lower()
    if address not in (None, url.hostname) or config.master_port not in (None, url.port):
        raise ConfigError(
            f"init_method={config.init_method!r} names another place than master_addr="
            f"{config.master_addr!r} and master_port={config.master_port}. Give only one of them."
        )


def is_loopback(host: str) -> bool:
    """Whether `host` says loopback. A name that merely resolves to it here may not elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in _LOOPBACK_NAMES


def _derive_ports(job: str) -> tuple[int, ...]:
    start = int.from_bytes(hashlib.sha256(job.encode(errors="replace")).digest()[:8], "big")
    # Far apart, so that one program's block of ports cannot take them all.
    stride = len(_DERIVED_PORTS) // _CANDIDATES + 1
    offsets = (start + stride * turn for turn in range(_CANDIDATES))
    return tuple(_DERIVED_PORTS[offset % len(_DERIVED_PORTS)] for offset in offsets)


def _no_address(topology: Topology) -> ConfigError:
    passing = {"openmpi": " (mpirun -x MASTER_ADDR=HOST)", "hydra": " (-genv MASTER_ADDR HOST)"}
    return ConfigError(
        f"Rank {topology.rank} of {topology.world_size} does not know where to meet the others. "
        f"Set MASTER_ADDR to the host of rank 0 for all ranks{passing.get(topology.launcher, '')}, "
        "or to 127.0.0.1 if they share one host, and MASTER_PORT to a free port. "
        "Or pass master_addr and master_port, or init_method."
    )
