"""The native kernel's binding, with threads as ranks.

Nothing here needs torch, so that `nox -s sanitizers` can run it on a build of its own.
"""

import ast
import importlib
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

MODULE = os.environ.get("KERNEL_MODULE", "runtime_manager.comm.backends.shm._kernel")
_kernel = importlib.import_module(MODULE) if os.environ.get("CI") else pytest.importorskip(MODULE)

STUB = Path(__file__).parents[3] / "runtime_manager/comm/backends/shm/_kernel.pyi"
SLOT = 1024
DIRECT = 3 * SLOT  # From here, peers read a tensor where it lies.
SUM = _kernel.REDUCERS.index("sum float32")


class Array(np.ndarray):
    """Has all that the kernel reads of a tensor."""

    def data_ptr(self):
        return self.ctypes.data


def tensor(values, dtype="float32"):
    return np.array(values, dtype).view(Array)


def floats(count):
    return tensor(np.ones(count))


def within(seconds):
    deadline = time.monotonic() + seconds

    def check():
        if time.monotonic() > deadline:
            raise TimeoutError

    return check


@pytest.fixture
def descriptor():
    with tempfile.TemporaryFile() as file:
        file.truncate(6 * SLOT)
        yield file.fileno()


@pytest.fixture
def connect(descriptor):
    def connect(rank=0, size=2, check=None):
        offsets = [2 * SLOT * peer for peer in range(size)]
        return _kernel.Kernel(descriptor, offsets, SLOT, DIRECT, rank, True, check or within(20))

    return connect


@pytest.fixture
def on_ranks(connect):
    """Return what `call(kernel, rank)` returns or raises on each rank."""

    def on_ranks(call, size=2):
        with ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(call, connect(rank, size), rank) for rank in range(size)]
            return [future.exception() or future.result() for future in futures]

    return on_ranks


def test_the_stub_matches_the_module(connect):
    def public(names):
        return {name for name in names if not name.startswith("_")}

    body = ast.parse(STUB.read_text()).body
    (kernel,) = [node for node in body if isinstance(node, ast.ClassDef)]
    constants = [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    functions = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    assert public(dir(_kernel)) == {kernel.name, *constants, *functions}
    methods = {node.name: node.args for node in kernel.body if isinstance(node, ast.FunctionDef)}
    assert public(dir(_kernel.Kernel)) == public(methods)
    for name, arguments in methods.items():
        count = len(arguments.posonlyargs) - 1
        call = _kernel.Kernel if name == "__new__" else getattr(connect(), name)
        for wrong in {max(count - 1, 0), count + 1} - {count}:
            with pytest.raises(TypeError, match=f" {count} arguments"):
                call(*[None] * wrong)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"descriptor": -1}, OSError, "Bad file descriptor"),
        ({"offsets": (0, 2 * SLOT)}, TypeError, "must be list"),
        ({"offsets": [0]}, ValueError, "two or more ranks"),
        ({"offsets": [0, None]}, TypeError, "integer"),
        ({"offsets": [0, -64]}, OverflowError, "negative"),
        ({"offsets": [0, 2 * SLOT + 8]}, ValueError, "not aligned"),
        ({"offsets": [0, 4 * SLOT + 64]}, ValueError, "beyond the file"),
        ({"offsets": [0, 6 * SLOT]}, ValueError, "out of range"),
        ({"slot_size": 192}, ValueError, "too small"),
        ({"slot_size": -SLOT}, ValueError, "too small"),
        ({"slot_size": SLOT - 1}, ValueError, "whole cache lines"),
        ({"slot_size": 2**63 - 64}, ValueError, "beyond the file"),
        ({"single_copy_from": 0}, ValueError, "no address"),
        ({"rank": -1}, ValueError, "this one among them"),
        ({"rank": 2}, ValueError, "this one among them"),
    ],
    ids=str,
)
def test_a_bad_layout_is_refused(descriptor, change, error, text):
    good = {"descriptor": descriptor, "offsets": [0, 2 * SLOT], "slot_size": SLOT}
    good |= {"single_copy_from": DIRECT, "rank": 0}
    with pytest.raises(error, match=text):
        _kernel.Kernel(*(good | change).values(), True, within(0))


ONE, TWO = floats(1), floats(2)
ODD = tensor([0] * 5, "uint8")
NO_MEMORY = SimpleNamespace(nbytes=4, data_ptr=lambda: 0)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "text"),
    [
        ("exchange", [b"", [1]], TypeError, "a tuple"),
        ("exchange", [b"", (object(),)], ValueError, "unmarshallable"),
        ("all_gather_bytes", ["text"], TypeError, "expected bytes"),
        ("all_reduce", [ONE, TWO, SUM], ValueError, "differs in length"),
        ("all_reduce", [ONE, None, SUM], ValueError, "differs in length"),
        ("all_reduce", [ODD, ODD, SUM], ValueError, "within an element"),
        ("all_reduce", [ONE, ONE, len(_kernel.REDUCERS)], ValueError, "out of range"),
        ("all_reduce", [ONE, ONE, -1], OverflowError, "negative"),
        ("all_reduce", [ONE, ONE, 2**64 - 1], ValueError, "out of range"),
        ("all_reduce", [ONE, ONE, "sum"], TypeError, "integer"),
        ("all_reduce", [NO_MEMORY, ONE, SUM], ValueError, "no memory"),
        ("all_reduce", [ONE, NO_MEMORY, SUM], ValueError, "no memory"),
        ("all_reduce", [[1.0], ONE, SUM], AttributeError, "nbytes|data_ptr"),
        ("all_reduce", [np.ones(1), ONE, SUM], AttributeError, "data_ptr"),
        ("reduce", [ONE, TWO, SUM, 0], ValueError, "differs in length"),
        ("reduce", [ONE, None, SUM, 0], ValueError, "differs in length"),
        ("reduce", [ODD, None, SUM, 1], ValueError, "within an element"),
        ("reduce", [ONE, ONE, SUM, 2], ValueError, "out of range"),
        ("reduce_scatter", [TWO, TWO, [4, 4], SUM], ValueError, "differs in length"),
        ("reduce_scatter", [TWO, ODD, [5, 3], SUM], ValueError, "within an element"),
        ("reduce_scatter", [TWO, ONE, [4, 8], SUM], ValueError, "longer than"),
        ("reduce_scatter", [TWO, ONE, [4, 0], SUM], ValueError, "shorter than"),
        ("reduce_scatter", [TWO, ONE, [8], SUM], ValueError, "one item for each"),
        ("gather", [ONE, TWO, [12, 2**64 - 4]], ValueError, "longer than"),
        ("gather", [ONE, TWO, [-4, 12]], OverflowError, "negative"),
        ("gather", [ONE, TWO, [4, 4.0]], TypeError, "integer"),
        ("gather", [ONE, TWO, (4, 4)], ValueError, "one item for each"),
        ("broadcast", [ONE, ONE, 2], ValueError, "out of range"),
        ("scatter", [[ONE], ONE, 0], ValueError, "one item for each"),
        ("scatter", [None, ONE, 2], ValueError, "out of range"),
        ("all_to_all", [[ONE], [ONE, ONE]], ValueError, "one item for each"),
        ("all_to_all", [[ONE, ONE], [ONE] * 3], ValueError, "one item for each"),
        ("all_to_all", [[ONE, ONE], [ONE, NO_MEMORY]], ValueError, "no memory"),
    ],
)
def test_a_bad_argument_is_refused_before_any_wait(connect, method, arguments, error, text):
    repeats = [] if method in ("exchange", "all_gather_bytes") else [0]
    with pytest.raises(error, match=text):
        getattr(connect(check=within(0)), method)(*arguments, *repeats)


@pytest.mark.parametrize(
    ("call", "who_notices"),
    [
        (lambda k, r: k.all_reduce(floats(r + 1), floats(r + 1), SUM, 0), [0, 1]),
        (lambda k, r: k.all_reduce(floats(999 + r), floats(999 + r), SUM, 0), [0, 1]),
        (lambda k, r: k.reduce(floats(r + 1), floats(r + 1), SUM, 1, 0), [1]),
        (
            lambda k, r: k.reduce_scatter(
                floats(2 + 2 * r), floats(r + 1), [4 + 4 * r] * 2, SUM, 0
            ),
            [0, 1],
        ),
        (lambda k, r: k.gather(floats(r + 1), floats(2 + 2 * r), [4 + 4 * r] * 2, 0), [0, 1]),
        (lambda k, r: k.gather(floats(2), floats(3), [[4, 8], [8, 4]][r], 0), [0, 1]),
        (lambda k, r: k.broadcast(None if r else ONE, floats(r + 1), 0, 0), [1]),
        (lambda k, r: k.broadcast(None, floats(1), 0, 0), [0, 1]),
        (lambda k, r: k.all_to_all([floats(r + 1)] * 2, [floats(r + 1), floats(r + 1)], 0), [0, 1]),
    ],
)
def test_a_wrong_length_from_a_peer_is_an_error(on_ranks, call, who_notices):
    for rank, outcome in enumerate(on_ranks(call)):
        if rank in who_notices:
            assert isinstance(outcome, ValueError) and "another number of bytes" in str(outcome)
        else:
            assert outcome is True


@pytest.mark.parametrize("length", [0, 1, SLOT - 64, SLOT - 63, 100_000])
def test_all_gather_bytes_gives_every_message_unless_all_are_equal(on_ranks, length):
    same = bytes(length)
    last_byte_differs = [same + bytes([rank // 2]) for rank in range(3)]
    lengths_differ = [same * rank + b"x" * rank for rank in range(3)]

    def call(kernel, rank):
        sent = same, last_byte_differs[rank], lengths_differ[rank]
        return [kernel.all_gather_bytes(message) for message in sent]

    equal = None if length <= SLOT - 64 else [same] * 3
    assert on_ranks(call, 3) == [[equal, last_byte_differs, lengths_differ]] * 3


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("count", [0, 5, 301, 7001, 300_001])
def test_each_collective(on_ranks, size, count):
    data = np.random.default_rng(0).integers(99, size=(size, size, count)).astype("float32")
    sizes = [4 * count] * size

    def call(kernel, rank):
        mine, root = tensor(data[rank]), size - 1
        out = [tensor(np.full((size, count), -1)) for _ in range(8)]
        kernel.all_reduce(mine, out[0], SUM, 0)
        kernel.reduce(mine, out[1] if rank == root else None, SUM, root, 0)
        kernel.reduce_scatter(mine, out[2][0], sizes, SUM, 0)
        kernel.gather(mine[0], out[3] if rank else None, sizes, 0)
        kernel.broadcast(mine if rank == root else None, out[4], root, 0)
        kernel.all_to_all(list(mine), list(out[5]), 0)
        kernel.scatter(list(mine) if rank == root else None, out[6][0], root, 0)
        kernel.all_reduce(mine, out[7], _kernel.REDUCERS.index("mean float32"), 0)
        assert np.array_equal(out[6][0], data[root, rank])
        assert np.array_equal(out[7], data.sum(0) / np.float32(size))
        assert np.array_equal(out[0], data.sum(0))
        assert rank != root or np.array_equal(out[1], data.sum(0))
        assert np.array_equal(out[2][0], data.sum(0)[rank])
        assert not rank or np.array_equal(out[3], data[:, 0])
        assert np.array_equal(out[4], data[root])
        assert np.array_equal(out[5], data[:, rank])
        assert np.array_equal(mine, data[rank])

    assert on_ranks(call, size) == [None] * size


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["max", "min"])
def test_a_nan_on_any_rank_wins(on_ranks, op, dtype):
    # Every combination, in the vectorised loop and in its remainder.
    data = np.stack(np.meshgrid(*[[np.nan, -np.inf, 1, np.inf, 2]] * 3)).reshape(3, -1)

    def call(kernel, rank):
        mine = tensor(data[rank], dtype)
        kernel.all_reduce(mine, mine, _kernel.REDUCERS.index(f"{op} {dtype}"), 0)
        return mine

    for result in on_ranks(call, 3):
        np.testing.assert_array_equal(result, getattr(np, op)(data, axis=0))


def test_a_tensor_need_not_be_aligned(on_ranks):
    def call(kernel, rank):
        mine = tensor([0] * 401, "uint8")[1:].view("float32")  # As `torch.frombuffer` allows.
        mine[:] = range(100)
        kernel.all_reduce(mine, mine, SUM, 0)
        return mine.tolist()

    assert on_ranks(call) == [list(range(0, 200, 2))] * 2


def test_calls_leak_no_reference(on_ranks):
    def call(kernel, rank):
        address, nbytes = (memory := floats(1000)).data_ptr(), memory.nbytes
        mine = SimpleNamespace(nbytes=nbytes, data_ptr=lambda: address)
        message = bytes([rank]) * 9
        watched = mine, address, nbytes, message
        before = list(map(sys.getrefcount, watched))
        kernel.all_reduce(mine, mine, SUM, 0)
        with pytest.raises(ValueError):
            kernel.all_reduce(mine, ONE, SUM, 0)
        heard = kernel.all_gather_bytes(message)
        assert list(map(sys.getrefcount, watched)) == before
        like_it = [bytes(9) + message]
        assert sys.getrefcount(heard) == sys.getrefcount(like_it)
        assert sys.getrefcount(heard[0]) == sys.getrefcount(like_it[0])

    assert on_ranks(call) == [None] * 2


def test_the_binding_counts_references_to_none_itself():
    """Newer headers' macros take None for immortal, and their build would crash Python 3.11."""
    assert "Py_RETURN_" not in STUB.with_name("module.c").read_text()


def test_a_wait_releases_the_gil(connect):
    # `check` runs no bytecode, so it gives no other thread a turn.
    polls = iter(range(250))
    waiting, peer = connect(check=polls.__next__), connect(rank=1)
    timer = threading.Timer(0.05, peer.all_gather_bytes, [b"late"])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        timer.start()
        assert waiting.all_gather_bytes(b"early") == [b"early", b"late"]
    finally:
        sys.setswitchinterval(interval)
        timer.join()


def test_a_wait_sleeps_until_the_check_raises(connect):
    kernel, began, used = connect(check=within(0.5)), time.monotonic(), time.thread_time()
    with pytest.raises(TimeoutError):
        kernel.all_reduce(ONE, ONE, SUM, 0)
    assert time.thread_time() - used < 0.05
    assert 0.4 < time.monotonic() - began < 3


def test_a_wait_answers_ctrl_c(connect):
    polls = iter(range(250))  # No bytecode, which would itself run the handler.
    kernel = connect(check=polls.__next__)
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            kernel.all_gather_bytes(b"")
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert next(polls) < 200


def test_a_call_within_a_call_is_refused(connect):
    kernel = connect(check=lambda: kernel.all_gather_bytes(b"inner"))
    with pytest.raises(RuntimeError, match="in a call"):
        kernel.all_gather_bytes(b"outer")


class Named(NamedTuple):
    first: object
    second: object


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([(), ()], [(), ()]),
        ([Named(1, [2.5])] * 2, [((1, 1), ([2.5], [2.5]))] * 2),
        ([(1, b"x" * 3000), ("a", None)], [((1, "a"), (b"x" * 3000, None))] * 2),
        ([(1, 2), (3,)], [((1, 3), (2, None)), ((1, 3),)]),
        ([(), (3,)], [(), ((None, 3),)]),
    ],
)
def test_an_exchange_gives_each_field_of_every_rank(on_ranks, rows, columns):
    assert on_ranks(lambda kernel, rank: kernel.exchange(b"digest", rows[rank])) == columns
    assert on_ranks(lambda kernel, rank: kernel.exchange(b"%d" % rank, rows[rank])) == [None] * 2


@pytest.mark.parametrize("count", [1, DIRECT])
def test_a_transfer_moves_nothing_unless_all_ranks_repeat_one_call(on_ranks, count):
    def call(kernel, rank):
        mine = floats(count)
        assert kernel.all_reduce(mine, mine, SUM, 7 + (rank == 2)) is False
        if rank:  # Rank 0 is in the exchange already, and takes no notice.
            assert kernel.all_reduce(mine, mine, SUM, 7) is False
        assert kernel.exchange(b"digest", (rank,)) == ((0, 1, 2),)
        assert kernel.all_reduce(mine, mine, SUM, 7) is True
        return set(mine.tolist())

    assert on_ranks(call, 3) == [{3}] * 3


def test_the_memory_of_a_rank_that_gave_up_is_not_read(connect):
    sender, receiver = connect(0, check=within(0)), connect(1, check=within(0.1))
    with pytest.raises(TimeoutError):
        sender.broadcast(mine := floats(DIRECT), mine, 0, 0)
    assert receiver.copies_once()
    with pytest.raises(TimeoutError):
        receiver.broadcast(None, floats(DIRECT), 0, 0)


class Stored(Array):
    room = 4

    def storage_offset(self):
        return 0

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: Stored.room)


def test_a_record_is_found_only_for_a_value_that_fits_it(monkeypatch):
    one, guard = floats(1).view(Stored), (lambda each: each.dtype == "float32", 4, 4)
    records = {
        ("op", None, (), 4): (
            ([guard] * 2, [list, dict], True, "of a list", len, (1,), ()),
            (guard, None, True, "of a tensor", len, (2,), ()),
        ),
        ("op", None, (), None): ((None, list, False, "of None", len, (3,), ()),),
    }

    def find(value, key=None):
        return _kernel.prepare_repeat(records, Stored, "op", key, (), value)

    before = sys.getrefcount(one)
    assert find([one, one]) == ("of a list", len, ([one, one], [[], {}], 1))
    assert find(one) == ("of a tensor", len, (one, one, 2))
    assert find(None) == ("of None", len, (None, [], 3))
    for other in (ONE, [], [one], [one, None], [one] * 3, one.view("int32"), "text"):
        assert find(other) is None
    assert find(one, key="another") is None and find(one, key=[]) is None
    assert sys.getrefcount(one) == before
    monkeypatch.setattr(Stored, "room", 3)
    assert find(one) is None
