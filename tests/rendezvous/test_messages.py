"""The encoding of messages, and the link that carries them."""

import math
import socket
import time
import types
import typing

import pytest

from runtime_manager.rendezvous import messages
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.messages import Members, RankInfo, Refusal, Retry, decode, encode
from runtime_manager.watchdog.messages import Status, Wait


@pytest.mark.parametrize(
    "message",
    [
        Members([RankInfo(0, 2, "h\u00f6st", 7, {"backend": "gloo"}), RankInfo(1, 2, "b", 8)]),
        Status(
            1,
            2,
            0.5,
            [Wait("world", 3, [0, 2], "barrier()", math.inf, 0.5, any_of=[1, 2])],
            {"world": 3},
            "a\nb",
            "b",
            failed_waits=[Wait("pair", 1, [0], "recv", 3.0, 0.25, any_of=[1])],
        ),
    ],
    ids=["members", "status"],
)
def test_a_nested_message_comes_back_from_one_line(message):
    line = encode(message)
    assert "\n" not in line and decode(line.encode()) == message


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"{}",
        b"[1]",
        b"\xff",
        b"GET / HTTP/1.1",
        b'{"@": "Path"}',
        b'{"@": "Hello"}',
        b'{"@": []}',
        b'{"@": "Hello", "token": 5}',
        b'{"@": "Hello", "token": "", "info": {"@": "Retry"}}',
        b'{"@": "Members", "infos": [{}]}',
        b'{"@": "Refusal", "text": "", "ranks": "01"}',
        b'{"@": "Refusal", "text": "", "ranks": [null]}',
        b'{"@": "Overdue", "waited": "1", "linking": true}',
        b'{"@": "Retry", "more": 1}',
        pytest.param(b"[" * 5000, id="deep"),
        pytest.param(b'["\\\\", "]]\\"]]", ' * 5000, id="deep behind strings"),
        pytest.param(("[" * 5000).encode("utf-16"), id="deep in UTF-16"),
    ],
)
def test_a_line_that_is_not_ours_is_no_message(line):
    assert decode(line) is None


def test_brackets_in_a_string_are_not_nesting():
    message = Refusal('\\"[{' * 1000 + "\\", [1])
    assert decode(encode(message)) == message


def test_text_that_is_not_unicode_still_travels():
    assert decode(encode(Refusal("no file a\udcffb", [1]))) == Refusal("no file a?b", [1])


def test_the_members_of_a_job_of_200_000_ranks_are_within_the_limit():
    host, node = "h" * 64, "/tmp/" + "n" * 64
    info = RankInfo(199_999, 200_000, host, 2**22, {}, node, 127, 128, "c" * 32, "f" * 39, 65535, 7)
    assert len(encode(Members([info] * 1000))) * 200 < messages.LONGEST_MESSAGE


def example(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return example(parts[0])
    if origin:
        return {"key": example(parts[1])} if origin is dict else [example(parts[0])]
    return kind(**{name: example(each) for name, each in typing.get_type_hints(kind).items()})


@pytest.mark.parametrize("kind", messages.Message.__subclasses__())
def test_every_field_of_every_message_has_a_type_that_travels(kind):
    line = encode(example(kind))
    assert encode(decode(line)) == line


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_line_past_the_limit_ends_the_link(end):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far = Link(listener.accept()[0])
    with near, far.socket:
        line, deadline = encode(Refusal("x" * 1000, [1])).encode(), time.monotonic() + 20
        near.sendall(line + b"\n" + b" " + line + end)
        assert far.receive(deadline, len(line)) == Refusal("x" * 1000, [1])
        assert far.receive(deadline, len(line)) is None and far.ended


def test_a_link_never_blocks_the_sender_and_gives_the_last_words_before_its_end():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = Link(socket.create_connection(listener.getsockname()))
        far = Link(listener.accept()[0])
    near.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    long, deadline = Refusal("x" * (1 << 20), [1]), time.monotonic() + 20
    near.send(long)
    while (received := far.receive()) is None and time.monotonic() < deadline:
        near.flush()
    assert received == long
    near.send(Retry())
    near.close()
    assert isinstance(far.receive(deadline), Retry)
    assert far.receive(deadline) is None and far.ended
    far.close()
