import json
import pickle
import signal
from datetime import timedelta

import numpy as np
import pytest
import torch
from pydantic import BaseModel, ValidationError

from runtime_manager.config import RuntimeConfig
from runtime_manager.config.variables import _warn_of_unknown, effective_config
from runtime_manager.errors import ConfigError

FULL = RuntimeConfig(
    rank=1,
    world_size=4,
    backend="cpu:gloo,cuda:nccl",
    device="cuda:1",
    master_addr="node1",
    master_port=1234,
    timeout=timedelta(days=400, microseconds=1),
    start_timeout=0.25,
    precision="tf32",
    seed=2**32 - 1,
    stop_signals=["SIGTERM", "SIGUSR1"],
    watchdog=False,
)


def test_defaults():
    assert RuntimeConfig().model_dump(exclude_none=True) == {
        "timeout": timedelta(minutes=10),
        "start_timeout": timedelta(minutes=5),
        "heartbeat_timeout": timedelta(minutes=5),
        "deterministic": False,
        "stop_signals": (),
        "check_collectives": True,
        "watchdog": True,
        "shared_memory": True,
        "env_defaults": True,
    }


def test_is_frozen_and_documented():
    with pytest.raises(ValidationError, match="frozen"):
        FULL.rank = 2
    properties = RuntimeConfig.model_json_schema()["properties"]
    assert all(properties[name]["description"] for name in RuntimeConfig.model_fields)


@pytest.mark.parametrize("config", [RuntimeConfig(), FULL])
def test_round_trips(config):
    assert RuntimeConfig.model_validate_json(config.model_dump_json()) == config
    assert RuntimeConfig(**json.loads(config.model_dump_json())) == config
    assert RuntimeConfig(**config.model_dump()) == config
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_json_saved_on_windows(encoding):
    text = FULL.model_dump_json(indent=2).replace("\n", "\r\n")
    assert RuntimeConfig.model_validate_json(text.encode(encoding)) == FULL
    assert RuntimeConfig.model_validate_json("\ufeff" + text) == FULL


def test_nests_in_a_users_model():
    class Experiment(BaseModel):
        runtime: RuntimeConfig = RuntimeConfig()

    experiment = Experiment.model_validate({"runtime": {"timeout": "2m"}})
    assert experiment.runtime.timeout == timedelta(seconds=120)
    assert Experiment.model_validate_json(experiment.model_dump_json()) == experiment
    with pytest.raises(ValidationError, match="did you mean 'timeout'"):
        Experiment.model_validate({"runtime": {"timout": 1}})


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (90, 90),
        (np.float32(0.5), 0.5),
        (timedelta(hours=1), 3600),
        (" 90 ", 90),
        ("1e3", 1000),
        ("90s", 90),
        ("30M", 1800),
        ("1h 30min", 5400),
        ("1.5 hours", 5400),
        ("250ms", 0.25),
        ("01:30:00", 5400),
        ("2-00:00:01", 172801),
        (str(timedelta(days=1, seconds=1)), 86401),
        ("PT10M", 600),
    ],
)
def test_durations(given, seconds):
    assert RuntimeConfig(timeout=given).timeout == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("field", "given", "kept"),
    [
        ("rank", np.int64(3), 3),
        ("backend", " GLOO ", "gloo"),
        ("backend", "CPU:gloo, cuda:NCCL", "cpu:gloo,cuda:nccl"),
        ("device", "CUDA:1", "cuda:1"),
        ("device", torch.device("cuda"), "cuda"),
        ("device", 2, "cuda:2"),
        ("device", "cpu:0", "cpu"),
        ("precision", "FP32", "fp32"),
        ("master_addr", "[::1]", "::1"),
        ("init_method", "TCP://[::1]:80", "tcp://[::1]:80"),
        ("init_method", "file:///tmp/Meet here", "file:///tmp/Meet here"),
        ("stop_signals", signal.SIGTERM, ("SIGTERM",)),
        ("stop_signals", [15, "usr1", "SIGTERM"], ("SIGTERM", "SIGUSR1")),
        ("stop_signals", "term, SigUsr1", ("SIGTERM", "SIGUSR1")),
        ("stop_signals", '["SIGINT"]', ("SIGINT",)),
        ("stop_signals", {"usr1", "hup"}, ("SIGHUP", "SIGUSR1")),
    ],
)
def test_spellings(field, given, kept):
    assert getattr(RuntimeConfig(**{field: given}), field) == kept


def test_a_backend_that_torch_registers_at_first_use_is_accepted(tmp_path, monkeypatch):
    (folder := tmp_path / "plugin-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[torch.distributed.backends]\nlate = plugin:add\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert RuntimeConfig(backend="cuda:late").backend == "cuda:late"


BAD_DURATIONS = [0, -1, True, None, float("inf"), float("nan"), 10**400, timedelta.max]
BAD_DURATIONS += ["", "soon", "01:30", "1,5s", "5 parsecs", "-5s", "P"]


@pytest.mark.parametrize("given", BAD_DURATIONS, ids=lambda value: repr(value)[:20])
def test_bad_durations(given):
    with pytest.raises(ValidationError, match="heartbeat_timeout"):
        RuntimeConfig(heartbeat_timeout=given)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"worldsize": 2}, "did you mean 'world_size'"),
        ({"zzz": 2}, "the fields are rank, "),
        ({"rank": True}, "whole number"),
        ({"rank": -2}, "greater than or equal to 0"),
        ({"seed": -1}, "greater than or equal to 0"),
        ({"rank": 1.5}, "integer"),
        ({"rank": 2, "world_size": 2}, "rank=2 does not fit world_size=2.*must be below"),
        ({"local_rank": 2, "local_world_size": 2}, "must be below local_world_size"),
        ({"local_world_size": 3, "world_size": 2}, "cannot exceed"),
        ({"seed": 2**32}, "less than"),
        ({"master_port": 65536}, "65535"),
        ({"master_addr": "node1:29500"}, "no scheme or port"),
        ({"backend": "ncl"}, "no backend 'ncl'; it knows gloo, nccl"),
        ({"backend": "gloo,nccl"}, "cpu:gloo,cuda:nccl"),
        ({"backend": "gpu:nccl"}, "'gpu' is not a device"),
        ({"device": "gpu"}, 'use "cpu", "cuda"'),
        ({"device": "meta"}, "not a device"),
        ({"device": "cuda:256"}, "not a device"),
        ({"device": True}, "whole number"),
        ({"precision": "bf16"}, "'fp32' or 'tf32'"),
        ({"init_method": "tcp://node1"}, "tcp://HOST:PORT"),
        ({"init_method": "file://relative"}, "ABSOLUTE"),
        ({"init_method": "tcp://a:1?rank=0"}, "query"),
        ({"init_method": "tcp://a:1?rank=one&world_size=2"}, "whole numbers"),
        ({"stop_signals": "kill"}, "SIGKILL cannot be caught"),
        ({"stop_signals": ["SIGTREM"]}, "not a signal"),
    ],
)
def test_bad_fields(fields, message):
    with pytest.raises(ValidationError, match=message):
        RuntimeConfig(**fields)


def test_variables_fill_only_what_is_not_set():
    environ = {
        "RUNTIME_MANAGER_TIMEOUT": " 30m\r",
        "runtime_manager_seed": '"7"',
        "RUNTIME_MANAGER_WATCHDOG": "OFF",
        "RUNTIME_MANAGER_STOP_SIGNALS": "'TERM,USR1'",
        "RUNTIME_MANAGER_SHARED_MEMORY": "outranked, so never parsed",
        "RUNTIME_MANAGER_START_TIMEOUT": " ",
        "RUNTIME_MANAGER_PRECISION": "None",
        "RUNTIME_MANAGER_MASTER_PORT": "-1",
        "RUNTIME_MANAGER_RANK": "1",
        "RUNTIME_MANAGER_DEVICE": "cpu",
    }
    config = effective_config(RuntimeConfig(seed=None, shared_memory=True), environ)
    assert config.model_dump(exclude_defaults=True) == {
        "timeout": timedelta(minutes=30),
        "seed": 7,
        "watchdog": False,
        "stop_signals": ("SIGTERM", "SIGUSR1"),
    }


@pytest.mark.parametrize("given", [-1, "-1", np.int64(-1)], ids=repr)
def test_minus_one_is_unset(given):
    names = ("rank", "world_size", "local_rank", "local_world_size", "master_port")
    assert RuntimeConfig(**dict.fromkeys(names, given)).model_dump() == RuntimeConfig().model_dump()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("TIMEOUT_SECONDS", "timeout"),
        ("TIMOUT", "timeout"),
        ("HEARTBEAT", "heartbeat_timeout"),
        ("heartbeat_timeout_s", "heartbeat_timeout"),
        ("START-TIMEOUT", "start_timeout"),
        ("STARTUP_TIMEOUT", "start_timeout"),
        ("PORT", "master_port"),
        ("ADDRESS", "master_addr"),
        ("SIGNALS", "stop_signals"),
        ("DISABLE_WATCHDOG", "watchdog"),
        ("RANDOM_SEED", "seed"),
        ("SHM", "shared_memory"),
        ("Q", r"\w+"),
    ],
)
def test_an_unknown_variable_warns_once_and_names_the_nearest_field(name, nearest):
    _warn_of_unknown.cache_clear()
    environ = {f"RUNTIME_MANAGER_{name}": "a secret"}
    with pytest.warns(UserWarning, match=f"_{name} is not a setting.* is {nearest}:") as caught:
        configs = [effective_config(RuntimeConfig(), environ) for _ in range(2)]
    assert configs == [RuntimeConfig()] * 2
    assert len(caught) == 1 and "secret" not in str(caught[0].message)


def test_an_explicit_meeting_place_outranks_its_other_spelling():
    environ = {"RUNTIME_MANAGER_INIT_METHOD": "tcp://a:1", "RUNTIME_MANAGER_MASTER_ADDR": "b"}
    assert effective_config(RuntimeConfig(master_addr="c"), environ).init_method is None
    assert effective_config(RuntimeConfig(init_method="tcp://c:2"), environ).master_addr is None


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"RUNTIME_MANAGER_TIMEOUT": "soon"}, "RUNTIME_MANAGER_TIMEOUT='soon'.*\"90s\".*unset it"),
        ({"RUNTIME_MANAGER_TIMEOUT": "none"}, "RUNTIME_MANAGER_TIMEOUT='none'"),
        ({"RUNTIME_MANAGER_WATCHDOG": "maybe"}, "RUNTIME_MANAGER_WATCHDOG='maybe'.*boolean"),
        ({"RUNTIME_MANAGER_SEED": "-1"}, "RUNTIME_MANAGER_SEED='-1'"),
        ({"RUNTIME_MANAGER_SEED": "1", "runtime_manager_seed": "2"}, "disagree"),
    ],
)
def test_bad_variables(environ, message):
    with pytest.raises(ConfigError, match=message):
        effective_config(RuntimeConfig(), environ)
