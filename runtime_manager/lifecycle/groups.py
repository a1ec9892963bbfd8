"""A run's groups: the world, each host's, the user's, and those of device meshes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist

from runtime_manager.cluster import Topology, backend_for
from runtime_manager.comm import Channel, Group, signature
from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends import LocalTransport, TorchTransport
from runtime_manager.compat import torch_api
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError, MismatchError, NotStartedError, name_ranks
from runtime_manager.lifecycle import teardown
from runtime_manager.lifecycle.default_group import DefaultGroup, torch_timeout
from runtime_manager.lifecycle.environment import gloo_settings
from runtime_manager.lifecycle.wiring import Wiring
from runtime_manager.modules.mesh import mesh_shape
from runtime_manager.rendezvous.network import LOOPBACK, gloo_interface
from runtime_manager.watchdog import Waits

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

GetProcessGroup = Callable[[], dist.ProcessGroup]


class Groups:
    """With one rank this needs no session, and makes a torch group only when asked for one."""

    def __init__(
        self,
        topology: Topology,
        config: RuntimeConfig,
        default: DefaultGroup,
        waits: Waits | None = None,
        abort_token: AbortToken | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
        address: str = LOOPBACK,
    ) -> None:
        assert topology.device is not None
        self.topology = topology
        self.config = config
        self.wiring: Wiring | None = None
        self.absent: Collection[int] | None = None
        self._device = topology.device
        self._default = default
        self._waits = waits or Waits(0)
        self._abort_token = abort_token
        self._on_failure = on_failure
        self._address = address
        self._channels: dict[str, Channel] = {}
        self._named: dict[str, Group | None] = {}
        self._mesh_names: set[str] = set()
        self._wrapped: dict[dist.ProcessGroup | tuple[int, ...], Group] = {}
        self._meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = {}
        self._made: list[dist.ProcessGroup] = []
        self._refusal: Callable[[], Exception] | None = None
        self._closing = False
        everyone = tuple(range(topology.world_size))
        self.world = self._add("world", everyone, "", self.process_group)
        self.channel = self._channels["world"]
        self.local = self.world

    def gloo_settings(self) -> contextlib.AbstractContextManager[None]:
        return gloo_settings(gloo_interface(self._address))

    def process_group(self) -> dist.ProcessGroup:
        if self._refusal is not None:
            raise self._refusal()
        if dist.group.WORLD is not None:
            return dist.group.WORLD
        if self.topology.world_size > 1:
            raise NotStartedError(
                f"rank {self.topology.rank}: the process group was destroyed while the runtime "
                "was running. Leave destroy_process_group until after shutdown."
            )
        with self.gloo_settings():
            return self._default.make(self.topology, dist.HashStore(), self.config.timeout)

    def add_local_group(self) -> None:
        nodes = [sorted(node) for node in self.topology.nodes or ()]
        here = tuple(next(node for node in nodes if self.topology.rank in node))
        if len(nodes) == 1:
            self.local = self._add("local", here, " of local_group", self.process_group)
            return
        with self._making("local_group"):
            timeout = torch_timeout(self.config.timeout)
            if self.topology.backend == "nccl" and self.process_group().bound_device_id:
                made = dist.split_group(None, nodes, timeout)  # One call, not one a host.
            else:
                made = dist.new_subgroups_by_enumeration(nodes, timeout)[0]
        assert made is not None
        self.local = self._add("local", here, " of local_group", self._getter(made))
        self._wrapped[made] = self.local

    def new_group(self, ranks: Iterable[int], name: str | None) -> Group | None:
        try:
            members = sorted(self.channel.require_rank("ranks[...]", rank) for rank in ranks)
            if not members or len(set(members)) < len(members):
                raise ValueError(f"ranks must name each member once, and is {members}")
            if name is not None and not isinstance(name, str):
                raise TypeError(f"name must be a string, not {name!r}")
            if name in self._named:
                raise ValueError(f"there is a group named {name!r} already: get it with group()")
        except Exception as error:
            self.channel.refuse("new_group", error)
        with self._making("new_group", f"{name_ranks(members)}, name={name!r}"):
            made = None
            if self.topology.world_size > 1:
                made = dist.new_group(members, torch_timeout(self.config.timeout))
        group = None
        if made is None:
            group = self._add(f"{len(self._channels)}", (0,), _label(name, [0]), self.process_group)
        elif self.topology.rank in members:
            group = self._wrap(made, name)
        if name is not None:
            self._named[name] = group
        return group

    def find(self, which: object) -> Group | None:
        if isinstance(which, Group):
            return which
        if isinstance(which, dist.ProcessGroup):
            return self._wrap(which)
        if isinstance(which, int) and which == dist.GroupMember.NON_GROUP_MEMBER:
            return None
        if not isinstance(which, str):
            raise TypeError(f"expected a name or a ProcessGroup that has this rank, not {which!r}")
        if which not in self._named:
            known = ", ".join(map(repr, self._named)) or "none yet"
            raise ConfigError(
                f"there is no group or mesh dimension named {which!r} (known: {known}). "
                "Make it first, with new_group or device_mesh."
            )
        return self._named[which]

    def device_mesh(self, sizes: Mapping[str, int], *, named: bool = True) -> DeviceMesh:
        from torch.distributed.device_mesh import init_device_mesh

        try:
            shape = mesh_shape(sizes, self.topology.world_size)
            if named and (taken := (shape.keys() & self._named.keys()) - self._mesh_names):
                raise ValueError(f"new_group has taken the name {min(taken)!r}: choose another")
        except Exception as error:
            self.channel.refuse("device_mesh", error)
        key = tuple(shape.items())
        self.process_group()
        with self._making("device_mesh", ", ".join(f"{name}={size}" for name, size in key)):
            if key not in self._meshes:
                # On a GPU, torch 2.9 would put NCCL into the mesh of a job that asked for gloo.
                on_gloo = self._device.type != "cpu" and self.topology.backend == "gloo"
                self._meshes[key] = init_device_mesh(
                    self._device.type,
                    tuple(shape.values()),
                    mesh_dim_names=tuple(shape),
                    backend_override=dict.fromkeys(shape, "gloo") if on_gloo else None,
                )
        for name in shape if named else ():
            self._named[name] = self._wrap(self._meshes[key].get_group(name), name)
            self._mesh_names.add(name)
        return self._meshes[key]

    def of_mesh(self, mesh: DeviceMesh) -> Group:
        ranks = tuple(map(operator.index, mesh.mesh.flatten().tolist()))
        if mesh.ndim == 1:
            return self._wrap(mesh.get_group())
        for group in mesh.get_all_groups():
            self._waits.time_group(group)
        if ranks == self.world.ranks:
            return self.world
        if ranks not in self._wrapped:
            self._wrapped[ranks] = self._add(f"mesh {ranks}", ranks, _label(None, ranks), None)
        return self._wrapped[ranks]

    @contextlib.contextmanager
    def without(self, absent: Collection[int]) -> Iterator[None]:
        """For a block that the ranks `absent` are not running."""
        self.absent = absent
        self._place_obstacles()
        try:
            yield
        finally:
            self.absent = None
            self._place_obstacles()

    def begin_closing(self) -> None:
        self._closing = True
        for channel in self._channels.values():
            channel.begin_closing()

    def refuse_all(self, refusal: Callable[[], Exception]) -> None:
        self._refusal = refusal
        self._place_obstacles()

    def close(self) -> None:
        """Let go of every connection, although the user may still hold a `Group`."""
        self.refuse_all(
            lambda: NotStartedError(
                "this group or result belongs to a run that has been shut down. "
                "Use it inside the `with` block, or make it again after start()."
            )
        )
        for channel in self._channels.values():
            channel.transport, channel.accelerator = LocalTransport(), None
            channel.in_shared_memory = False
            channel.on_failure = None
        if self.wiring is not None:
            self.wiring.close()
        alive = torch_api.registered_groups()
        left = [group for group in self._made if group in alive and not self._default.is_ours]
        for held in (self._made, self._wrapped, self._meshes, self._named):
            held.clear()
        failed = self._abort_token is not None and self._abort_token.make_error is not None
        teardown.destroy(left, self.config, failed=failed)

    @contextlib.contextmanager
    def _making(self, method: str, options: str = "") -> Iterator[None]:
        """Agree first: torch would hang, or connect the wrong ranks, if they differed."""
        before = set(torch_api.registered_groups())
        with self.channel, self.gloo_settings():
            self.channel.agree(signature(method, None, options))
            yield
        for group in torch_api.registered_groups():
            if group not in before:
                torch_api.set_timeout(group, torch_timeout(self.config.timeout))
                self._made.append(group)
                self._waits.own_group(group)

    def _getter(self, group: dist.ProcessGroup) -> GetProcessGroup:
        """Holds the group by name, since a reference would keep its sockets open after the run."""
        name = group.group_name

        def get() -> dist.ProcessGroup:
            self.process_group()
            for candidate in torch_api.registered_groups():
                if candidate.group_name == name:
                    return candidate
            raise NotStartedError("this group's ProcessGroup has been destroyed: make a new one.")

        return get

    def _wrap(self, group: dist.ProcessGroup, name: str | None = None) -> Group:
        if group is dist.group.WORLD:
            return self.world
        if group not in self._wrapped:
            ranks = tuple(dist.get_process_group_ranks(group))
            self._waits.time_group(group)
            unique = f"group {torch_api.common_names()[group]}"
            while unique in self._channels:  # A destroyed group's name may come again.
                unique += "'"
            self._wrapped[group] = self._add(
                unique, ranks, _label(name, ranks), self._getter(group)
            )
        return self._wrapped[group]

    def _add(
        self, name: str, ranks: tuple[int, ...], label: str, getter: GetProcessGroup | None
    ) -> Group:
        channel = Channel(
            ranks,
            ranks.index(self.topology.rank),
            self._device,
            label=label,
            abort_token=self._abort_token,
            checked=self.config.check_collectives,
        )
        channel.on_failure = self._on_failure
        if self._closing:
            channel.begin_closing()
        kind = self._device.type
        if kind != "cpu" and getter is not None:
            backend = self.topology.backend
            if name != "world" and len(ranks) > 1:
                backend = str(dist.get_backend_config(getter()))
            # gloo would copy through the CPU anyway, and lacks some operations on a GPU.
            if backend_for(backend, kind) not in (None, "gloo"):
                channel.accelerator_type = kind
                channel.accelerator = LocalTransport()
                if len(ranks) > 1:
                    channel.accelerator = TorchTransport(
                        getter, lambda message: channel.transport.exchange(message), self._device
                    )
        if self.wiring is not None and len(ranks) > 1:
            self.wiring.connect_later(name, channel)
        self._channels[name] = channel
        self._waits.add_waiter(name, channel)
        channel.obstacle = self._obstacle(channel)
        return Group(channel, getter or self.process_group)

    def _place_obstacles(self) -> None:
        for channel in self._channels.values():
            channel.obstacle = self._obstacle(channel)

    def _obstacle(self, channel: Channel) -> Callable[[], Exception] | None:
        needed = set(channel.ranks).intersection(self.absent or ())
        if self._refusal is not None or not needed:
            return self._refusal
        rank = self.topology.rank
        return lambda: MismatchError(
            f"rank {rank} called a collective inside main_first or run_on_main. It needs "
            f"{name_ranks(needed)}, which cannot be in that block now. Move it out of the block.",
            [rank],
        )


def _label(name: str | None, ranks: Iterable[int]) -> str:
    return f" of the group of {name_ranks(ranks)}" if name is None else f" of group {name!r}"
