import json
from itertools import islice
from pathlib import Path

import pytest

from runtime_manager.errors import ConfigError
from runtime_manager.launchers.hostlist import HostList

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "hostlists.json").read_text())
EXPECTED = {case["nodelist"]: case["hosts"] for case in RECORDED} | {
    # Where we differ from Slurm 22.05's scontrol on purpose.
    "node[1-2]-ib": ["node1-ib", "node2-ib"],
    "node[1-2].cluster.example": ["node1.cluster.example", "node2.cluster.example"],
    "node[1-2": None,
    "node1]": None,
    "node[[1-2]]": None,
    "node[1,]": None,
}


@pytest.mark.parametrize(("text", "hosts"), EXPECTED.items())
def test_expansion(text, hosts):
    if hosts is None:
        with pytest.raises(ConfigError, match=r"SLURM_NODELIST=.*malformed.*MASTER_ADDR"):
            HostList(text, "SLURM_NODELIST")
    else:
        listed = HostList(text)
        assert list(listed) == list(listed) == hosts


def test_an_absurd_list_costs_nothing():
    hosts = HostList("r[1-999999999999]n[01-999999999999]")
    assert list(islice(hosts, 2)) == ["r1n01", "r1n02"]
