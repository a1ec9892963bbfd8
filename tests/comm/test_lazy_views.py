"""Views that torch has yet to negate or conjugate count by their values, not by their memory."""

import itertools

import pytest
import torch
from torch import nn

from runtime_manager import CheckpointError
from runtime_manager.state.fingerprints import fingerprints
from tests.comm.jobs import on_each_backend

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def views():
    """What makes a view, and its values. A view of one element is contiguous too."""
    dtypes = torch.complex32, torch.complex64, torch.complex128
    for dtype, length in itertools.product(dtypes, (1, 3)):

        def conjugated(dtype=dtype, length=length):
            return torch.tensor([1 - 1j] * length, dtype=dtype).conj()

        yield conjugated, [1 + 1j] * length
        yield lambda make=conjugated: make().imag, [1.0] * length


@on_each_backend(2, accelerators=False)
def test_every_collective(manager, backend):
    for make, values in views():
        twice, plain = [2 * x for x in values], torch.tensor(values, dtype=make().dtype)
        for value in (make(), make() if manager.rank else plain):
            assert manager.all_reduce(value).tolist() == twice
            assert manager.all_reduce([value, value], "mean", weight=2)[1].tolist() == values
            assert manager.all_gather(manager.reduce_scatter(value)).tolist() == twice
            assert manager.broadcast(manager.reduce(value)).tolist() == twice
            assert manager.all_gather(value).tolist() == values * 2
            assert manager.broadcast(value, src=1).tolist() == values
            assert manager.scatter([value, value], src=1).tolist() == values
            assert manager.all_to_all([value, value])[1].tolist() == values
            assert manager.all_gather_object(value)[1].tolist() == values
            manager.check_replicas(value)
        assert manager.all_reduce(make(), inplace=True).tolist() == twice
        assert manager.all_reduce([make(), make()], inplace=True)[1].tolist() == twice
        for src, expected in enumerate((twice, values)):
            target = make() if manager.rank else plain + plain
            manager.broadcast_parameters(target, src=src)
            assert target.tolist() == expected


def test_fingerprints_checkpoints_and_casts(runtime, tmp_path):
    def holding(tensor):
        (module := nn.Module()).register_buffer("x", tensor)
        return module

    for make, values in views():
        plain = torch.tensor(values, dtype=make().dtype)
        assert len(set(fingerprints([make(), plain]))) == 1
        assert runtime.full_state_dict(holding(make()))["x"].tolist() == values
        others = [] if plain.is_complex() else [torch.float16, torch.float32]
        for dtype in (plain.dtype, *others):
            runtime.save_checkpoint(tmp_path, {"module": holding(make())}, keep=1)
            runtime.load_checkpoint(tmp_path, {"module": holding(loaded := plain.to(dtype) * 0)})
            assert loaded.tolist() == values

            runtime.save_checkpoint(tmp_path, {"module": holding(plain.to(dtype))}, keep=1)
            state = {"module": holding(loaded := make().copy_(torch.zeros_like(plain)))}
            if dtype == plain.dtype:
                runtime.load_checkpoint(tmp_path, state)
                assert loaded.tolist() == values
            else:
                with pytest.raises(CheckpointError, match="negated view"):
                    runtime.load_checkpoint(tmp_path, state)
