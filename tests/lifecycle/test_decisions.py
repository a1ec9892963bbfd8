"""What a start decides, without processes or a GPU."""

import os
from dataclasses import replace

import pytest
import torch.distributed as dist

from runtime_manager import ConfigError, RuntimeConfig, StartupError
from runtime_manager.cluster import Accelerators, resolve
from runtime_manager.lifecycle.default_group import usable_backend
from runtime_manager.lifecycle.environment import default_variables, variables
from runtime_manager.lifecycle.session import check_own_gpus

ALONE = resolve(RuntimeConfig(), {}, None, Accelerators(None, 0))
SPREAD = replace(ALONE, rank=5, world_size=8, local_rank=1, local_world_size=4, one_host=False)


def test_one_rank_exports_no_identity():
    assert default_variables(ALONE, {}) == {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "NCCL_IB_DISABLE": "1",
    }


def test_several_hosts_keep_infiniband_and_a_stale_rank_is_replaced():
    environ = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TOKENIZERS_PARALLELISM": "1", "RANK": "0"}
    assert default_variables(SPREAD, environ) == {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
    }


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


def test_two_ranks_on_one_gpu_are_named():
    check_own_gpus(["a", "b", "", ""])
    with pytest.raises(StartupError, match="ranks 0, 2 are on one GPU") as caught:
        check_own_gpus(["a", "b", "a"])
    assert caught.value.ranks == (0, 2)


def test_only_the_backends_of_this_ranks_devices_must_exist(monkeypatch):
    monkeypatch.setattr(dist, "is_backend_available", lambda name: name == "gloo")
    mixed = replace(ALONE, backend="cpu:gloo,cuda:nccl")
    assert (usable_backend(ALONE), usable_backend(mixed)) == ("gloo", "cpu:gloo")
    with pytest.raises(ConfigError, match="has no nccl"):
        usable_backend(replace(mixed, device_type="cuda"))
