"""The encoding of messages, and the link that carries them."""

import math
import socket
import time

import pytest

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
            [Wait("world", 3, [0, 2], "barrier()", math.inf, 0.5, any_of=[1, 2])],
            {"world": 3},
            "a\nb",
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
    ],
)
def test_a_line_that_is_not_ours_is_no_message(line):
    assert decode(line) is None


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
