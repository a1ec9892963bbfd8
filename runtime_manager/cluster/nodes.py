"""Which ranks share a node. Every rank computes the same answer from the same reports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from runtime_manager.cluster import devices
from runtime_manager.cluster.model import INDEX_MARK, Accelerators, Topology
from runtime_manager.errors import ConfigError, group_ranks, name_ranks
from runtime_manager.rank_info import RankInfo


def locate(
    topology: Topology,
    environ: Mapping[str, str],
    members: Sequence[RankInfo],
    accelerators: Accelerators,
) -> Topology:
    """Fill in what the launcher did not tell, from the report of each rank, in rank order."""
    nodes = [_number(node, members) for host in _by_host(members) for node in _split(host, members)]
    if not _all_indexed(members):
        nodes.sort(key=min)
    node_rank, here = next((i, node) for i, node in enumerate(nodes) if topology.rank in node)
    size = topology.local_world_size or len(here)
    hints = topology.hints
    if sorted(here.values()) != list(range(size)):
        hints += (
            f"This node holds {name_ranks(here)} with local ranks {sorted(here.values())}, "
            f"not 0 to {size - 1}. Check LOCAL_RANK and LOCAL_WORLD_SIZE, or unset them.",
        )
    origins = dict(topology.origins)
    for name, value in (("node_rank", node_rank), ("num_nodes", len(nodes))):
        if getattr(topology, name) != value:
            origins[name] = "found at start"
    located = replace(
        topology,
        local_rank=here[topology.rank],
        local_world_size=size,
        node_rank=node_rank,
        num_nodes=len(nodes),
        origins=origins,
        hints=hints,
        one_host=len(nodes) == 1,
        several_hosts=len(nodes) > 1,
        nodes=tuple(tuple(sorted(node, key=node.__getitem__)) for node in nodes),
    )
    current = {members[rank].device_index for rank in here}
    if topology.asked_index is None and None not in current and len(current) == len(here) > 1:
        # Each rank of the node is on a device of its own, so the one on device 0 chose it too.
        located = replace(located, asked_index=members[topology.rank].device_index)
    located = devices.place(located, accelerators, environ)
    if located.device_problem:
        raise ConfigError(located.device_problem, [topology.rank])
    return located


def _all_indexed(members: Sequence[RankInfo]) -> bool:
    return all(member.node and member.node.startswith(INDEX_MARK) for member in members)


def _by_host(members: Sequence[RankInfo]) -> list[list[int]]:
    if all(member.local_world_size == len(members) for member in members):
        return [list(range(len(members)))]  # the launcher knows better than containers' names
    indexed = _all_indexed(members)
    hosts = group_ranks(enumerate(("" if indexed else m.host, m.node or "") for m in members))
    if indexed:
        return [hosts[key] for key in sorted(hosts, key=lambda key: (len(key[1]), key[1]))]
    return list(hosts.values())


def _split(ranks: list[int], members: Sequence[RankInfo]) -> list[list[int]]:
    """Split a host that a launcher treats as several nodes, which shows as repeated local ranks."""
    given = [members[rank].local_rank for rank in ranks if members[rank].local_rank is not None]
    sizes = [members[rank].local_world_size or len(ranks) for rank in ranks]
    if len(set(given)) == len(given) and min(sizes) >= len(ranks):
        return [ranks]
    if len(given) == len(ranks):
        for nodes in _layouts(ranks, members):
            if all(_is_whole(node, members) for node in nodes):
                return nodes
    raise ConfigError(
        f"The host {members[ranks[0]].host} runs {name_ranks(ranks)}, with local ranks "
        f"{[members[rank].local_rank for rank in ranks]} and local world sizes "
        f"{[members[rank].local_world_size for rank in ranks]}, which cannot all be right. "
        "Correct LOCAL_RANK and LOCAL_WORLD_SIZE, or unset them to have them found at start.",
        ranks,
    )


def _layouts(ranks: list[int], members: Sequence[RankInfo]) -> Iterator[list[list[int]]]:
    """Yield the nodes that placement in blocks would mean, then those of round-robin."""
    blocks: list[list[int]] = []
    for rank in ranks:
        if not blocks or members[rank].local_rank == 0:
            blocks.append([])
        blocks[-1].append(rank)
    yield blocks

    turns: dict[tuple[int | None, int | None], int] = {}
    dealt: dict[tuple[int | None, int], list[int]] = {}
    for rank in ranks:
        size, local_rank = members[rank].local_world_size, members[rank].local_rank
        turn = turns[size, local_rank] = turns.get((size, local_rank), 0) + 1
        dealt.setdefault((size, turn), []).append(rank)
    yield list(dealt.values())


def _is_whole(node: list[int], members: Sequence[RankInfo]) -> bool:
    numbered = {members[rank].local_rank for rank in node} == set(range(len(node)))
    return numbered and all(members[rank].local_world_size in (None, len(node)) for rank in node)


def _number(node: list[int], members: Sequence[RankInfo]) -> dict[int, int]:
    """Map each rank to its local rank. Those that were given none take the free ones in order."""
    given = {rank: members[rank].local_rank for rank in node}
    free = iter(sorted(set(range(len(node))).difference(given.values())))
    return {rank: next(free) if local is None else local for rank, local in given.items()}
