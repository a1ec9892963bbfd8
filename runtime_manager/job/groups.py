"""A run's groups: the world, each host's, the user's, and those of device meshes."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from runtime_manager.cluster import is_nccl
from runtime_manager.comm import Communicator, Group, Signature, communicator_of
from runtime_manager.compat import torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError, NotStartedError, name_ranks
from runtime_manager.job import teardown
from runtime_manager.job.communicators import Communicators
from runtime_manager.job.default_group import DefaultGroup, torch_timeout
from runtime_manager.job.gloo import gloo_settings
from runtime_manager.job.meshes import mesh_shape
from runtime_manager.modules import stale
from runtime_manager.rendezvous.network import LOOPBACK

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_T = TypeVar("_T")


class Groups:
    """With several ranks, torch's default group must exist. One rank makes it when first asked."""

    def __init__(
        self,
        communicators: Communicators,
        config: RuntimeConfig,
        default: DefaultGroup,
        address: str = LOOPBACK,
    ) -> None:
        self.communicators = communicators
        self.topology = topology = communicators.topology
        self.config = config
        self._default = default
        self._address = address
        self._timeout = torch_timeout(config.timeout)
        self._named: dict[str, Group | None] = {}
        self._mesh_names: set[str] = set()
        self._wrapped: dict[dist.ProcessGroup | tuple[int, ...], Group] = {}
        self._meshes: dict[tuple[tuple[str, int], ...], DeviceMesh] = {}
        self._made: list[dist.ProcessGroup] = []
        stale.disconnect()  # The user may have destroyed a group that an earlier run adopted.
        everyone = tuple(range(topology.world_size))
        self.world = self._add("world", everyone, "", dist.group.WORLD)
        self.comm = communicator_of(self.world)
        nodes = [sorted(node) for node in topology.nodes or ()]
        if len(nodes) > 1:
            made = self.comm.run("local_group", self._make, "local_group()", self._split, nodes)
            self.local = self._wrap(made, " of local_group")
        else:
            self.local = self._add("local", everyone, " of local_group", dist.group.WORLD)

    def process_group(self) -> dist.ProcessGroup:
        if self.communicators.refusal is not None:
            raise self.communicators.refusal()
        if dist.group.WORLD is not None:
            return dist.group.WORLD
        if self.topology.world_size > 1:
            raise NotStartedError(
                f"rank {self.topology.rank}: the process group was destroyed while the runtime "
                "was running. Leave destroy_process_group until after shutdown."
            )
        with gloo_settings(self._address):
            return self._default.make(self.topology, dist.HashStore(), self.config.timeout)

    def new_group(self, comm: Communicator, ranks: Iterable[int], name: str | None) -> Group | None:
        """An operation for the world's communicator."""
        given = [comm.require_rank("ranks[...]", rank) for rank in ranks]
        members = sorted(given)
        if not members or len(set(members)) < len(members):
            raise ValueError(f"ranks must name each member once, and is {members}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        if name in self._named:
            raise ValueError(f"there is a group named {name!r} already: get it with group()")
        if given != members and not isinstance(ranks, set | frozenset):
            warnings.warn(
                f"new_group orders its ranks, so {given} becomes {members}: within the group, "
                f"rank {members[0]} is rank 0. Pass them in order to avoid this warning.",
                stacklevel=4,  # The caller of the runtime's method.
            )
        call = f"new_group({name_ranks(members)}, name={name!r})"
        group = None
        if comm.size == 1:
            comm.exchange(Signature(call))
            group = self._add("alone", (0,), _label(name, members), None)
        elif (made := self._make(comm, call, dist.new_group, members, self._timeout)) and (
            self.topology.rank in members
        ):
            group = self._wrap(made, _label(name, members))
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

    def device_mesh(self, comm: Communicator, sizes: Mapping[str, int], named: bool) -> DeviceMesh:
        """An operation for the world's communicator. If `named`, `find` gets its dimensions."""
        shape = mesh_shape(sizes, comm.size)
        if named and (taken := (shape.keys() & self._named.keys()) - self._mesh_names):
            raise ValueError(f"new_group has taken the name {min(taken)!r}: choose another")
        self.process_group()
        key = tuple(shape.items())
        call = f"device_mesh({', '.join(f'{name}={size}' for name, size in key)})"
        mesh = self._make(comm, call, lambda: self._meshes.get(key) or self._new_mesh(shape))
        self._meshes[key] = mesh
        for name in shape if named else ():
            self._named[name] = self._wrap(mesh.get_group(name), _label(name, ()))
            self._mesh_names.add(name)
        return mesh

    def of_mesh(self, mesh: DeviceMesh) -> Group:
        ranks = tuple(map(operator.index, mesh.mesh.flatten().tolist()))
        if mesh.ndim == 1:
            return self._wrap(mesh.get_group())
        for group in mesh.get_all_groups():
            self.communicators.observer.time_group(group)
        if ranks == self.world.ranks:
            return self.world
        if ranks not in self._wrapped:
            self._wrapped[ranks] = self._add(f"mesh {ranks}", ranks, _label(None, ranks), None)
        return self._wrapped[ranks]

    def close(self) -> None:
        """Destroy the torch groups made here, unless the default group will take them along."""
        self.communicators.close()
        alive = torch_groups.registered_groups()
        left = [group for group in self._made if group in alive and not self._default.is_ours]
        for held in (self._made, self._wrapped, self._meshes, self._named):
            held.clear()
        failed = self.communicators.abort_token.make_error is not None
        teardown.destroy(left, self.config, failed=failed)

    def _make(self, comm: Communicator, call: str, make: Callable[..., _T], *args: Any) -> _T:
        """Agree first: torch would hang, or connect the wrong ranks, if they differed."""
        before = set(torch_groups.registered_groups())
        comm.exchange(Signature(call))
        with gloo_settings(self._address):
            made = make(*args)
        for group in torch_groups.registered_groups():
            if group not in before:
                torch_groups.set_timeout(group, self._timeout)
                self._made.append(group)
                self.communicators.observer.time_group(group, override=True)
                self.communicators.own_groups.add(group.group_name)
        return made

    def _split(self, nodes: list[list[int]]) -> Any:
        if is_nccl(self.topology.backend) and self.process_group().bound_device_id:
            return dist.split_group(None, nodes, self._timeout)  # One call, not one a host.
        return dist.new_subgroups_by_enumeration(nodes, self._timeout)[0]

    def _new_mesh(self, shape: dict[str, int]) -> DeviceMesh:
        from torch.distributed.device_mesh import init_device_mesh

        # On a GPU, torch 2.9 would put NCCL into the mesh of a job that asked for gloo.
        on_gloo = self.topology.device_type != "cpu" and self.topology.backend == "gloo"
        return init_device_mesh(
            self.topology.device_type,
            tuple(shape.values()),
            mesh_dim_names=tuple(shape),
            backend_override=dict.fromkeys(shape, "gloo") if on_gloo else None,
        )

    def _wrap(self, group: dist.ProcessGroup, label: str | None = None) -> Group:
        if group is dist.group.WORLD:
            return self.world
        if group not in self._wrapped:
            ranks = tuple(dist.get_process_group_ranks(group))
            self.communicators.observer.time_group(group)
            name = f"group {self.communicators.observer.groups.common_name(group)}"
            self._wrapped[group] = self._add(name, ranks, label or _label(None, ranks), group)
        return self._wrapped[group]

    def _add(
        self, name: str, ranks: tuple[int, ...], label: str, group: dist.ProcessGroup | None
    ) -> Group:
        comm = self.communicators.add(name, ranks, label, group)
        if group is None or group is dist.group.WORLD:
            return Group(comm, self.process_group)
        # By name, since a reference would keep its sockets open after the run.
        return Group(comm, partial(self._find_process_group, group.group_name))

    def _find_process_group(self, name: str) -> dist.ProcessGroup:
        self.process_group()
        for group in torch_groups.registered_groups():
            if group.group_name == name:
                return group
        raise NotStartedError("this group's ProcessGroup has been destroyed: make a new one.")


def _label(name: str | None, ranks: Iterable[int]) -> str:
    return f" of the group of {name_ranks(ranks)}" if name is None else f" of group {name!r}"
