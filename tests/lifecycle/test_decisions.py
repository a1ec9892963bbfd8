"""What a start decides, without processes or a GPU."""

import os
from dataclasses import replace

import pytest
import torch.distributed as dist

from runtime_manager import ConfigError, RuntimeConfig
from runtime_manager.cluster import Accelerators, resolve
from runtime_manager.environ import variables
from runtime_manager.job.default_group import usable_backend
from runtime_manager.process.variables import address_variables, default_variables, nccl_variables

ALONE = resolve(RuntimeConfig(), {}, None, Accelerators(None, 0))
SPREAD = replace(ALONE, rank=5, world_size=8, local_rank=1, local_world_size=4, one_host=False)


def test_one_rank_exports_no_identity():
    assert default_variables(ALONE, {}) == {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def test_infiniband_is_turned_off_on_one_host_unless_someone_has_chosen(tmp_path):
    pair, file = replace(ALONE, world_size=2, local_world_size=2), tmp_path / "nccl.conf"
    environ = {"NCCL_CONF_FILE": str(file)}
    file.write_text("# NCCL_IB_DISABLE=0\nNCCL_DEBUG=WARN\n")
    assert nccl_variables(pair, environ)["NCCL_IB_DISABLE"] == "1"
    assert "NCCL_IB_DISABLE" not in nccl_variables(pair, environ | {"NCCL_NET": "IB"})
    file.write_text("NCCL_DEBUG=WARN\nNCCL_IB_DISABLE=0\n")
    assert "NCCL_IB_DISABLE" not in nccl_variables(pair, environ)


def test_several_hosts_keep_infiniband_and_a_stale_rank_is_replaced():
    assert not nccl_variables(SPREAD, {})
    environ = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TOKENIZERS_PARALLELISM": "1", "RANK": "0"}
    assert default_variables(SPREAD, environ) == {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "NODE_RANK": "0",
    }


@pytest.mark.parametrize(
    ("host", "port", "given", "exported"),
    [
        ("node1", 7, {}, {"MASTER_ADDR": "node1", "MASTER_PORT": "7"}),
        ("node1", 7, {"MASTER_ADDR": "node1", "MASTER_PORT": "-1"}, {"MASTER_PORT": "7"}),
        ("node1", 7, {"MASTER_ADDR": " ", "MASTER_PORT": "7"}, {"MASTER_ADDR": "node1"}),
        ("10.0.0.1", None, {}, {"MASTER_ADDR": "10.0.0.1"}),
        ("127.0.0.1", 7, {"MASTER_ADDR": "localhost", "MASTER_PORT": "7"}, {}),
        ("127.0.0.1", 7, {"MASTER_ADDR": "node1", "MASTER_PORT": "8"}, {}),
        ("127.0.0.1", 7, {"MASTER_ADDR": "a", "MASTER_PORT": "7"}, {"MASTER_ADDR": "127.0.0.1"}),
    ],
)
def test_the_address_is_exported_where_it_is_unset_or_not_listened_on(host, port, given, exported):
    assert address_variables(host, port, given) == exported


@pytest.mark.parametrize(("old", "new"), [("0", "0"), (" ", "1")])
def test_the_deprecated_variable_is_taken_over(old, new):
    changes = default_variables(ALONE, {"NCCL_ASYNC_ERROR_HANDLING": old})
    assert changes["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == new
    assert changes["NCCL_ASYNC_ERROR_HANDLING"] is None


def test_a_variable_that_the_user_changes_during_the_run_is_kept(monkeypatch):
    for name in ("OURS", "THEIRS"):
        monkeypatch.setenv(name, "before")
    with variables({"OURS": None, "THEIRS": "default"}):
        os.environ["THEIRS"] = "chosen"
    assert (os.environ["OURS"], os.environ["THEIRS"]) == ("before", "chosen")


def test_only_the_backends_of_this_ranks_devices_must_exist(monkeypatch):
    monkeypatch.setattr(dist, "is_backend_available", lambda name: name == "gloo")
    mixed = replace(ALONE, backend="cpu:gloo,cuda:nccl")
    assert (usable_backend(ALONE), usable_backend(mixed)) == ("gloo", "cpu:gloo")
    with pytest.raises(ConfigError, match="has no nccl"):
        usable_backend(replace(mixed, device_type="cuda"))
