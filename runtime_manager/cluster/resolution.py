"""Each value from the first source that has it: explicit, process group, environment, default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from runtime_manager.cluster import devices, nccl
from runtime_manager.cluster.model import INDEX_MARK, Accelerators, GroupSnapshot, Topology
from runtime_manager.config import RuntimeConfig, split_init_method
from runtime_manager.config.model import misfit
from runtime_manager.config.variables import find_variables, parse_variable
from runtime_manager.errors import ConfigError
from runtime_manager.launchers import Launch, Number, detect, suggests_several_hosts

_LOCAL = ("local_rank", "local_world_size", "node_rank", "num_nodes")
_WITH_SOURCE = ("rank", "local_rank", "world_size", "backend", "device")


class _Found(NamedTuple):
    value: Any
    source: str
    origin: str


def resolve(
    config: RuntimeConfig,
    environ: Mapping[str, str],
    group: GroupSnapshot | None,
    accelerators: Accelerators,
) -> Topology:
    """Work out all that can be known without talking to another rank."""
    found = _above_launchers(config, environ, group)
    launch = detect(environ, found["world_size"].value if "world_size" in found else None)
    _add_identity(found, launch)
    launch = _fit(launch, found)
    for name in _LOCAL:
        _add(found, name, getattr(launch, name))
    _cross_check(found)
    _infer_local(found)

    index = _add_device_and_backend(found, group, accelerators)
    value = {name: item.value for name, item in found.items()}
    node = launch.node_label
    if node is None and launch.node_rank:
        node = f"{INDEX_MARK}{launch.node_rank.get()}"
    one_host = value.get("local_world_size") == value["world_size"]
    hosts_named = "local_world_size" in value or suggests_several_hosts(environ)
    topology = Topology(
        rank=value["rank"],
        world_size=value["world_size"],
        backend=value["backend"],
        launcher=launch.name,
        local_rank=value.get("local_rank"),
        local_world_size=value.get("local_world_size"),
        node_rank=value.get("node_rank"),
        num_nodes=value.get("num_nodes"),
        device_type=torch.device(value["device"]).type,
        chosen_device=None,
        asked_index=index,
        device_problem=None,
        sources={name: found[name].source if name in found else "default" for name in _WITH_SOURCE},
        origins={
            **dict.fromkeys(_LOCAL, "found at start"),
            **{name: item.origin for name, item in found.items()},
        },
        hints=(*launch.hints, *_unserved(found, accelerators)),
        node=node,
        one_host=one_host,
        # Our own `launch` has one host, whatever its ranks inherit or are told.
        several_hosts=hosts_named and not one_host and launch.name != "launch",
        nodes=((0,),) if value["world_size"] == 1 else None,
    )
    return devices.place(topology, accelerators, environ)


def _above_launchers(
    config: RuntimeConfig, environ: Mapping[str, str], group: GroupSnapshot | None
) -> dict[str, _Found]:
    variables = find_variables(environ)
    _, query = split_init_method(config)
    found = {}
    for name in ("rank", "world_size", "local_rank", "local_world_size", "backend", "device"):
        if (value := getattr(config, name)) is not None:
            found[name] = _Found(value, "explicit", f"{name}={value!r}")
        elif name in query:
            found[name] = _Found(query[name], "explicit", f"{name}={query[name]} in init_method")
        elif (value := getattr(group, name, None)) is not None:
            found[name] = _Found(value, "process_group", f"the process group's {name} {value}")
        elif name in variables:
            variable, text = variables[name]
            if (value := parse_variable(name, variable, text)) is not None:
                found[name] = _Found(value, "environment", f"{variable}={text}")
    return found


def _add(found: dict[str, _Found], name: str, number: Number | None) -> None:
    if name not in found and number is not None:
        found[name] = _Found(number.get(), "environment", number.origin)


def _add_identity(found: dict[str, _Found], launch: Launch) -> None:
    if "world_size" not in found and launch.doubt:
        raise ConfigError(
            f"The world size is unknown: {launch.doubt}. Set RUNTIME_MANAGER_WORLD_SIZE to the "
            "number of processes that run this program (1 if it is alone)."
        )
    _add(found, "world_size", launch.world_size)
    _add(found, "rank", launch.rank)
    rank, world = found.get("rank"), found.get("world_size")
    if world is None and rank and (rank.value, rank.source) != (0, "explicit"):
        raise ConfigError(
            f"{rank.origin} gives a rank, but nothing gives the world size. Set WORLD_SIZE or "
            "RUNTIME_MANAGER_WORLD_SIZE to the number of processes, or pass world_size; "
            "to run alone, leave the rank unset."
        )
    if rank is None and world and world.value > 1 and launch.name == "env" and launch.node_rank:
        raise ConfigError(
            f"{world.origin} and {launch.node_rank.origin} are set but RANK is not, as when "
            "Lightning starts the processes itself. Put the `with DistributedRuntime():` block "
            "after `fabric.launch()`. To have the block around that call or `trainer.fit()`, "
            "start the script with torchrun or srun. Without Lightning, set RANK for each process."
        )
    if rank is None and world and world.value > 1:
        raise ConfigError(
            f"{world.origin} gives several processes, but nothing gives this one's rank. Start "
            "them with a launcher such as torchrun, set RANK for each, or pass rank; to run "
            "alone, leave the world size unset."
        )
    found.setdefault("rank", _Found(0, "default", "the default rank 0"))
    found.setdefault("world_size", _Found(1, "default", "the default world size 1"))


def is_whole_job(launch: Launch, world_size: int) -> bool:
    """Whether the launcher's job is the one that was resolved, as far as can be told."""
    return launch.world_size is None or launch.world_size.peek() in (None, world_size)


def _fit(launch: Launch, found: dict[str, _Found]) -> Launch:
    """Drop the launcher's local values where they describe another job than the resolved one."""
    world = found["world_size"]
    rank, size = (n.peek() if n else None for n in (launch.local_rank, launch.local_world_size))
    own_world = launch.world_size is not None and world.origin == launch.world_size.origin
    fits = own_world or ((rank or 0) < world.value and (size or 1) <= world.value)
    if "local_world_size" in found:
        wanted = found["local_world_size"].value
        fits = fits and (size == wanted if size else (rank or 0) < wanted)
    elif "local_rank" in found and size:
        fits = fits and found["local_rank"].value < size
    if fits and is_whole_job(launch, world.value):
        return launch
    launch = replace(launch, node_rank=None, num_nodes=None, node_label=None)
    # LOCAL_RANK still names a slot on this host when ranks are renumbered. A cluster launcher's
    # values, or a single task's, were inherited by every process that the task has spawned.
    if fits and launch.plain and launch.world_size and launch.world_size.peek() != 1:
        return launch
    dropped = [n.origin for n in (launch.local_rank, launch.local_world_size) if n]
    hint = f"Ignored {' and '.join(dropped)}: they describe another job than {world.origin}."
    hints = (*launch.hints, hint) if dropped else launch.hints
    return replace(launch, local_rank=None, local_world_size=None, hints=hints)


def _cross_check(found: dict[str, _Found]) -> None:
    values = {name: item.value for name, item in found.items()}
    if problem := misfit(values, {name: item.origin for name, item in found.items()}):
        raise ConfigError(f"{problem}. Correct or unset the one that is wrong.")


def _infer_local(found: dict[str, _Found]) -> None:
    """Add the local values that follow from the others. On several hosts, few do."""
    world = found["world_size"].value
    if world == 1 or ("num_nodes" in found and found["num_nodes"].value == 1):
        found.setdefault("local_world_size", _Found(world, "default", "one host"))
    size = found["local_world_size"].value if "local_world_size" in found else None
    if size == world:
        found.setdefault("local_rank", _Found(found["rank"].value, "default", "one host"))
        for name, value in (("node_rank", 0), ("num_nodes", 1)):
            if name not in found or found[name].value != value:
                found[name] = _Found(value, "default", "one host")
    elif size == 1:
        found.setdefault("local_rank", _Found(0, "default", "alone on its host"))


def _add_device_and_backend(
    found: dict[str, _Found], group: GroupSnapshot | None, accelerators: Accelerators
) -> int | None:
    """Settle the device's type and the backend, and return the device index asked for, if any."""
    backend = found.get("backend")
    named = backend.value if backend and backend.value != "undefined" else None
    if "device" not in found:
        kind = devices.default_device_type(named, accelerators)
        reason = "no accelerator to use" if kind == "cpu" else "this rank's accelerator"
        found["device"] = _Found(kind, "default", reason)
    device = torch.device(found["device"].value)
    if named is None:
        default = devices.default_backend(device.type)
        source = backend.source if backend else "default"
        found["backend"] = _Found(default, source, f"torch's default for {device.type}")
    if device.index is None and group and group.device and group.device.type == device.type:
        return group.device.index
    # Device 0 is also current where nobody chose, so `locate` settles that case.
    if device.index is None and accelerators.current and accelerators.type == device.type:
        found["device"] = found["device"]._replace(origin="the current device")
        return accelerators.current
    return device.index


def _unserved(found: dict[str, _Found], accelerators: Accelerators) -> Iterator[str]:
    """Say why an accelerator, such as a Mac's, is left idle although nobody asked for that."""
    kind = accelerators.type
    unserved = kind and not devices.backend_for(devices.default_backend(kind), kind)
    if unserved and found["device"][:2] == ("cpu", "default"):
        yield (
            f"No backend of torch serves the {kind} device, so the CPU is used. With "
            f'device="{kind}" the collectives work on it, but wrap_ddp and wrap_fsdp do not.'
        )


def check_against_group(config: RuntimeConfig, topology: Topology, group: GroupSnapshot) -> None:
    """Refuse explicit values that contradict the live process group."""
    differences = [
        f"{name}={wanted}, but the group has {actual}"
        for name, wanted, actual in [
            ("rank", config.rank, group.rank),
            ("world_size", config.world_size, group.world_size),
        ]
        if wanted not in (None, actual)
    ]
    kind = topology.device_type
    if config.backend is not None:
        actual = group.backend
        if actual == "undefined":
            actual = devices.default_backend(kind)
        # Only the part in use counts: "nccl" agrees with "cpu:gloo,cuda:nccl" on a GPU.
        used = kind if devices.backend_for(config.backend, kind) else "cpu"
        names = {devices.backend_for(each, used) for each in (config.backend, actual)}
        if len(names) > 1 and not all(map(nccl.is_nccl, names)):
            differences.append(f"backend={config.backend!r}, but the group has {actual}")
    if config.device is not None and group.device is not None:
        device = torch.device(config.device)
        if device.type != group.device.type or device.index not in (None, group.device.index):
            differences.append(f"device={config.device!r}, but the group has {group.device}")
    if differences:
        raise ConfigError(
            f"The config contradicts the existing process group: {'; '.join(differences)}. "
            "Leave these unset to adopt the group, or destroy it before start.",
            [group.rank],
        )


def check_against_running(asked: RuntimeConfig, running: RuntimeConfig, topology: Topology) -> None:
    """Refuse arguments that contradict the config, or the resolved values, of the present run."""
    resolved: dict[str, list[object]] = {
        "rank": [topology.rank],
        "world_size": [topology.world_size],
        "local_rank": [topology.local_rank],
        "local_world_size": [topology.local_world_size],
        "backend": [topology.backend],
        "device": [str(topology.device), topology.device_type],
    }
    differences = []
    for name in sorted(asked.model_fields_set):
        wanted = getattr(asked, name)
        actual = [*resolved.get(name, ()), getattr(running, name)]
        if wanted is not None and wanted not in actual:
            differences.append(f"  {name}: running with {actual[0]}, asked for {wanted}")
    if differences:
        raise ConfigError(
            f"the runtime of rank {topology.rank} is running with other settings\n"
            + "\n".join(differences)
            + "\nCall DistributedRuntime() without arguments, or shut it down first.",
            [topology.rank],
        )
