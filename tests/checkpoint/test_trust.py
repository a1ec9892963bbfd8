"""What a load builds from a pickle, and what it refuses."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import os
import pathlib
import pickle
import sys
import types
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from runtime_manager import CheckpointError
from runtime_manager.checkpoint.trust import Trust
from runtime_manager.compat import torch_checkpoint
from tests.checkpoint.helpers import logged

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    class Mode(enum.Flag):
        FAST, SAFE = 1, 2

    mode: Mode


class Meter:
    def __init__(self, path=None):
        self.total = 0
        if path:
            os.mkdir(path)


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_the_usual_values_load_by_default(runtime, tmp_path):
    when = datetime.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC"))
    containers = (
        collections.deque([1], 2),
        collections.defaultdict(list, a=[1]),
        frozenset([1]),
        {2},
    )
    values = {
        "containers": [*containers, range(3), slice(2), bytearray(b"a"), b"\xff", 1j, ...],
        "dates": [when, when.date(), when.time(), datetime.timedelta(1)],
        "numbers": [decimal.Decimal("1.5"), fractions.Fraction(1, 3), array.array("f", [1])],
        "names": [pathlib.Path("a"), uuid.UUID(int=1), argparse.Namespace(a=1)],
        "space": types.SimpleNamespace(a=torch.ones(1)),
        "numpy": [np.float32(1), np.arange(2), np.dtype("f2"), np.int8, np.ma.array([1], mask=[1])],
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([1]), torch.strided, nn.GELU()],
        "result": torch.ones(2).max(0),
        "own": [Point(1, 2), Settings(Settings.Mode.FAST), Settings.Mode(3), np.array([{}, "a"])],
    }
    with logged() as said:
        runtime.save_checkpoint(tmp_path, values)
    runtime.load_checkpoint(tmp_path, state := dict.fromkeys(values))
    assert (repr(state), said) == (repr(values), [])


def test_torchs_schedulers_load_by_default(runtime, tmp_path):
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1, 0.9)
        parts = [lr_scheduler.MultiStepLR(optimizer, [1]), lr_scheduler.LambdaLR(optimizer, abs)]
        return {
            "one": lr_scheduler.OneCycleLR(optimizer, 1, 10),
            "cyclic": lr_scheduler.CyclicLR(optimizer, 0.1, 1),
            "chain": lr_scheduler.ChainedScheduler(parts[:1]),
            "average": swa_utils.SWALR(optimizer, 0.1),
            "scaler": torch.amp.GradScaler("cpu"),
        }

    with logged() as said:
        path = runtime.save_checkpoint(tmp_path, make())
    assert (runtime.load_checkpoint(tmp_path, make()), said) == (path, [])


@pytest.mark.parametrize("function", [os.mkdir, Meter, pathlib.Path.mkdir])
def test_a_load_calls_nothing_that_the_files_choose(runtime, tmp_path, function):
    value = Calls(function, made := tmp_path / "made")
    with logged() as said:
        runtime.save_checkpoint(tmp_path / "run", {"value": value})
    assert "weights_only=False" in said[0]
    for present in (None, value, Meter()):
        with pytest.raises(CheckpointError, match=rf"{function.__name__}.*weights_only=False"):
            runtime.load_checkpoint(tmp_path / "run", {"value": present})
    assert not made.exists()
    runtime.load_checkpoint(tmp_path / "run", {"value": None}, weights_only=False)
    assert made.is_dir()


def test_an_object_loads_where_the_state_holds_one_of_its_class(runtime, tmp_path):
    state = {"meters": {}}
    runtime.load_checkpoint(tmp_path, state, missing_ok=True)
    state["meters"]["loss"] = meter = Meter()
    meter.total = 3
    with logged() as said:
        for _ in range(2):
            runtime.save_checkpoint(tmp_path, state)
    assert len(said) == 1 and "Meter" in said[0]
    with pytest.raises(CheckpointError, match=r"test_trust\.Meter"):
        runtime.load_checkpoint(tmp_path, {"meters": {}})
    runtime.load_checkpoint(tmp_path, state := {"meters": collections.defaultdict(Meter)})
    assert state["meters"]["loss"].total == 3
    with torch.serialization.safe_globals([Meter]):
        runtime.load_checkpoint(tmp_path, state := {"meters": None})
    assert state["meters"]["loss"].total == 3


class Counts(collections.Counter):
    pass


class Window(collections.deque):
    def __init__(self, items=(), maxlen=2):
        super().__init__(items, maxlen)
        self.seen = 0


def test_subclasses_of_containers_load_where_the_state_holds_them(runtime, tmp_path):
    (window := Window([1, 2, 3])).seen = 3
    runtime.save_checkpoint(tmp_path, saved := {"counts": Counts("aab"), "window": window})
    runtime.load_checkpoint(tmp_path, state := {"counts": Counts(), "window": Window()})
    assert repr(state) == repr(saved) and state["window"].seen == 3


def test_other_ways_to_call_are_shut(tmp_path):
    made, unpickler = str(tmp_path / "made"), Trust(lambda: {Meter}).unpickler
    through = Calls(torch_checkpoint.rebuild_subclass, Meter, torch.Tensor, (made,), {})
    name = f"{__name__}\nMeter\n".encode()
    for data in [
        pickle.dumps(through, 2),
        pickle.dumps(Calls(getattr, pathlib.Path(made), "mkdir"), 2),
        pickle.dumps(Calls(torch.storage._load_from_bytes, b""), 2),
        b"(V" + made.encode() + b"\ni" + name + b".",  # The opcode INST.
        b"c" + name + b"N}Va\nK\x01s\x86b.",  # Sets an attribute of the class.
        b"cthis\ns\n.",
    ]:
        with pytest.raises(CheckpointError, match="does not build"):
            unpickler(io.BytesIO(data)).load()
    assert not (os.path.exists(made) or hasattr(Meter, "a") or "this" in sys.modules)
    with pytest.raises(RuntimeError):  # `torch.load` would take it for an old format.
        torch_checkpoint.load_with(pickle.dumps(Calls(os.mkdir, made)), unpickler, None)


def test_the_index_of_the_first_format_runs_nothing(runtime, tmp_path):
    import shutil

    from tests.checkpoint.test_contents import FORMAT_1

    index = next(shutil.copytree(FORMAT_1, tmp_path / "run").glob("*/.metadata"))
    data = pickle.dumps(Calls(os.mkdir, str(tmp_path / "made")))
    index.write_bytes(data.ljust(index.stat().st_size))
    with pytest.raises(CheckpointError, match=r"\.metadata is not an index.*mkdir"):
        runtime.load_checkpoint(tmp_path / "run", {})
    assert not (tmp_path / "made").exists()
