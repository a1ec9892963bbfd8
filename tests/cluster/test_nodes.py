import pytest
import torch

from runtime_manager.cluster import Accelerators, locate, resolve
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError
from runtime_manager.rank_info import RankInfo

CONFIG = RuntimeConfig()


def start(hosts, gpus=0, **columns):
    """Resolve and locate every rank. Each keyword is a variable, with one character a rank."""
    accelerators = Accelerators("cuda" if gpus else None, gpus)
    environs = [
        {"RANK": str(rank), "WORLD_SIZE": str(len(hosts))}
        | {name: values[rank] for name, values in columns.items()}
        for rank in range(len(hosts))
    ]
    before = [resolve(CONFIG, environ, None, accelerators) for environ in environs]
    members = [
        RankInfo(
            each.rank, len(hosts), host, 1, {}, each.node, each.local_rank, each.local_world_size
        )
        for host, each in zip(hosts, before, strict=True)
    ]
    return [
        locate(each, environ, members, accelerators)
        for each, environ in zip(before, environs, strict=True)
    ]


@pytest.mark.parametrize(
    ("hosts", "columns", "nodes"),
    [
        ("aaa", {}, ((0, 1, 2),)),
        ("bab", {}, ((0, 2), (1,))),
        ("aab", {"LOCAL_RANK": "100"}, ((1, 0), (2,))),
        ("aaa", {"LOCAL_RANK": " 0 "}, ((1, 0, 2),)),
        # Containers with their own host names, on a machine that the launcher knows to be one.
        ("ab", {"LOCAL_WORLD_SIZE": "22"}, ((0, 1),)),
        # A node index outranks host names, and orders the nodes.
        ("aabc", {"TORCHELASTIC_RUN_ID": "xxxx", "GROUP_RANK": "1001"}, ((1, 2), (0, 3))),
        # NODE_RANK splits a host, but a stale one joins no hosts.
        ("aaa", {"NODE_RANK": "001"}, ((0, 1), (2,))),
        ("abb", {"NODE_RANK": "000"}, ((0,), (1, 2))),
        # Repeated local ranks: in blocks, round-robin, uneven.
        ("aaaa", {"LOCAL_RANK": "0101"}, ((0, 1), (2, 3))),
        ("aaaa", {"LOCAL_RANK": "0011", "LOCAL_WORLD_SIZE": "2222"}, ((0, 2), (1, 3))),
        ("aaa", {"LOCAL_RANK": "001", "LOCAL_WORLD_SIZE": "212"}, ((0, 2), (1,))),
        ("aa", {"LOCAL_WORLD_SIZE": "11"}, ((0,), (1,))),
    ],
)
def test_all_ranks_find_the_same_nodes(hosts, columns, nodes):
    for topology in start(hosts, **columns):
        assert (topology.nodes, topology.num_nodes) == (nodes, len(nodes))
        here = nodes[topology.node_rank]
        assert (here[topology.local_rank], topology.local_world_size) == (topology.rank, len(here))
        assert (topology.one_host, topology.hints) == (len(nodes) == 1, ())


def test_the_device_follows_the_local_rank_found():
    devices = [topology.device for topology in start("aba", gpus=2)]
    assert devices == [torch.device("cuda", index) for index in (0, 0, 1)]
    with pytest.raises(ConfigError, match=r"Local rank 2 .* sees only 2"):
        start("aaa", gpus=2)


def test_a_launchers_odd_local_ranks_are_kept_with_a_hint():
    topology = start("aabb", LOCAL_RANK="2301")[0]
    assert topology.local_rank == 2
    assert "local ranks [2, 3]" in topology.hints[0]


@pytest.mark.parametrize("columns", [{"LOCAL_RANK": "011"}, {"LOCAL_WORLD_SIZE": "222"}])
def test_local_values_that_form_no_nodes_are_refused(columns):
    with pytest.raises(ConfigError, match=r"host a runs ranks 0-2.*LOCAL_RANK") as caught:
        start("aaa", **columns)
    assert caught.value.ranks == (0, 1, 2)
