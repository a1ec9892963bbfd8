"""The process-wide settings of a run: variables, thread count, precision and device."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch

from runtime_manager import precision
from runtime_manager.cluster import Accelerators, Topology, has_device_backend, nccl
from runtime_manager.compat import torch_api
from runtime_manager.config import RuntimeConfig
from runtime_manager.environ import variables
from runtime_manager.errors import StartupError
from runtime_manager.launchers import Environment
from runtime_manager.rendezvous import Membership
from runtime_manager.rendezvous.network import gloo_interface, is_loopback

# The index that a run made current, by device type. A later run must not take it for the user's.
_moved_to: dict[str, int] = {}


@contextmanager
def process_settings(
    config: RuntimeConfig, topology: Topology, membership: Membership, sharers: int
) -> Iterator[None]:
    """Apply a run's settings, and put them back afterwards. Only the current device stays.

    `sharers` is the number of ranks that compete for this rank's cores.
    """
    assert topology.device is not None
    with ExitStack() as stack:
        if config.env_defaults:
            stack.enter_context(variables(default_variables(topology, os.environ)))
            if topology.world_size > 1:
                address = address_variables(membership.host, membership.port, os.environ)
                stack.enter_context(variables(address))
            if sharers > 1:
                stack.enter_context(share_cores(sharers))
        if config.precision is not None:
            stack.enter_context(precision.precision_scope(config.precision))
        if config.deterministic:
            stack.enter_context(precision.deterministic_scope())
        _bind_device(topology.device, topology.rank)
        if has_device_backend(topology):
            stack.enter_context(torch_api.barriers_on(topology.device.index))
        yield


def gloo_settings(address: str) -> AbstractContextManager[None]:
    """For while a gloo group is made, by a rank that the others reach at `address`.

    A variable is torch's only way to say where gloo listens.
    """
    interface = gloo_interface(address)
    unset = interface is not None and not os.environ.get("GLOO_SOCKET_IFNAME")
    return variables({"GLOO_SOCKET_IFNAME": interface} if unset else {})


def default_variables(topology: Topology, environ: Mapping[str, str]) -> dict[str, str | None]:
    deprecated = environ.get("NCCL_ASYNC_ERROR_HANDLING", "").strip()
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": deprecated or "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    # A variable would outrank NCCL's files, and rule out a network that was asked for by name.
    chosen = any(nccl.setting(name, environ) for name in ("NCCL_IB_DISABLE", "NCCL_NET"))
    if topology.one_host and topology.world_size > 1 and not chosen:
        defaults["NCCL_IB_DISABLE"] = "1"
    changes: dict[str, str | None] = {
        name: value for name, value in defaults.items() if not environ.get(name, "").strip()
    }
    if "NCCL_ASYNC_ERROR_HANDLING" in environ:
        changes["NCCL_ASYNC_ERROR_HANDLING"] = None
    if topology.world_size > 1:
        # Also over a stale value, which would give other libraries the wrong rank.
        for name in ("rank", "local_rank", "world_size", "local_world_size", "node_rank"):
            changes[name.upper()] = str(getattr(topology, name))
    return changes


def address_variables(host: str, port: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Where the ranks met, for other libraries. What is set stays: it may be meant for RPC."""
    env, changes = Environment(environ), {}
    given_host, given_port = env.text("MASTER_ADDR"), env.text("MASTER_PORT")
    if port is not None and given_port is None:
        changes["MASTER_PORT"] = given_port = str(port)
    # The store of a job on one host listens on loopback, whatever name that host was given.
    on_loopback = given_port == str(port) and is_loopback(host)
    if given_host is None or (on_loopback and not is_loopback(given_host)):
        changes["MASTER_ADDR"] = host
    return changes


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores_digest() -> str:
    """Equal for the ranks of a host that compete for the same cores."""
    return hashlib.blake2b(repr(sorted(usable_cores())).encode(), digest_size=4).hexdigest()


def _may_have_second_threads() -> bool:
    try:
        return Path("/sys/devices/system/cpu/smt/active").read_text().strip() != "0"
    except OSError:
        return True


@contextmanager
def share_cores(sharers: int) -> Iterator[None]:
    """Give torch this rank's share of the cores, unless the user chose a thread count."""
    before, cores, machine = torch.get_num_threads(), len(usable_cores()), os.cpu_count() or 1
    chosen = any(
        os.environ.get(name, "").strip() for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    )
    # Torch's default is the number of cores, with or without their second threads.
    halves = (cores // 2, machine // 2) if _may_have_second_threads() else ()
    chosen = chosen or before not in (cores, machine, *halves)
    share = max(1, min(before, cores) // sharers)
    if chosen or share == before:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        if torch.get_num_threads() == share:
            torch.set_num_threads(before)


def visible_accelerators() -> Accelerators:
    """Looks without making a context, so that a later fork and device choice stay possible."""
    kind, count = "cuda", torch.cuda.device_count()
    if not count:
        other = torch.accelerator.current_accelerator()
        if other is None or other.type == "cuda" or not torch.accelerator.is_available():
            return Accelerators(None, 0)
        kind, count = other.type, torch.accelerator.device_count()
    current = _current_index(kind)
    return Accelerators(kind, count, None if current == _moved_to.get(kind) else current)


def _current_index(kind: str) -> int | None:
    """`set_device` initialises torch's module for the device, so until then none was chosen."""
    module = torch.get_device_module(kind)
    if hasattr(module, "is_initialized") and module.is_initialized():
        return int(module.current_device())
    return None


def _set_device(device: torch.device) -> None:
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "set_device"):
        module.set_device(device)


def call_on(device: torch.device, function: Callable[[], None]) -> None:
    """Call `function` with `device` current. Each new thread starts on device 0."""
    _set_device(device)
    function()


def _bind_device(device: torch.device, rank: int) -> None:
    """Make `device` the current one, and try it."""
    if device.type == "cpu":
        return
    try:
        if _current_index(device.type) != device.index:
            _moved_to[device.type] = device.index
        _set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise StartupError(
            f"rank {rank} cannot use {device}: {error}\n"
            'Check the driver and CUDA_VISIBLE_DEVICES, or set device="cpu".',
            [rank],
        ) from error


def gpu_identity(device: torch.device) -> str:
    """What NCCL knows the device by; empty if that is unknown, or it may be shared."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    if properties is None:
        return ""
    return nccl.gpu_identity(properties(device), torch_api.nccl_version(), os.environ)
