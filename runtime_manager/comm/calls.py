"""A call's signature, which all ranks must share, and the error when they do not."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType

import torch

from runtime_manager.comm.values import Structure, label_of, render
from runtime_manager.errors import MismatchError, name_ranks

HEAD_BYTES = 16
UNCHECKED = bytes(HEAD_BYTES)
REFUSED = b"\xff" * HEAD_BYTES

_WIDTH = 160
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__)
)

Account = tuple[str, str, bool]  # A rank's call, where it was made, and whether it was refused.


class Call:
    """Only `head`, a digest, travels while the ranks agree."""

    __slots__ = ("head", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        data = text.encode(errors="backslashreplace")
        self.head = hashlib.blake2b(data, digest_size=HEAD_BYTES).digest()

    def __str__(self) -> str:
        return _excerpt(self.text, 0)


@functools.lru_cache(maxsize=1024, typed=True)
def signature(method: str, key: object = None, options: str = "", value: Structure = "") -> Call:
    label = "" if key is None else f" key={label_of(key)}"
    return Call(f"{method}({options}){label} {render(value)}".rstrip())


def call_site() -> str:
    """The line of the user's that led here."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and os.path.basename(path) != "contextlib.py":
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def _excerpt(text: str, difference: int) -> str:
    """Shorten a long signature to its start and the place where the ranks differ."""
    if len(text) > _WIDTH and difference > _WIDTH // 2:
        text = f"{text[: _WIDTH // 4]} ... {text[difference - _WIDTH // 4 :]}"
    return text if len(text) <= _WIDTH else f"{text[:_WIDTH]} ..."


def mismatch(where: str, ranks: Sequence[int], accounts: Sequence[Account]) -> MismatchError:
    sides: dict[tuple[str, bool], list[int]] = defaultdict(list)
    sites: dict[tuple[str, bool], str] = {}
    for rank, (text, site, refused) in zip(ranks, accounts, strict=True):
        sides[text, refused].append(rank)
        sites.setdefault((text, refused), site)
    columns = enumerate(zip(*(text for text, refused in sides if not refused), strict=False))
    difference = next((index for index, letters in columns if len(set(letters)) > 1), 0)
    width = max(len(name_ranks(side)) for side in sides.values())
    lines = [
        f"  {name_ranks(side):{width}}  {text if refused else _excerpt(text, difference)}"
        f"   {sites[text, refused]}"
        for (text, refused), side in sides.items()
    ]
    odd = [rank for (_, refused), side in sides.items() if refused for rank in side]
    if odd:
        advice = f"Fix the argument on {name_ranks(odd)}."
    else:
        usual = max(sides.values(), key=len)
        odd = [rank for rank in ranks if rank not in usual]
        advice = (
            "Every rank must call the same collectives in the same order, on matching values. "
            f"Look for what differs on {name_ranks(odd)}."
        )
        if any(text.startswith("backward") for text, _ in sides):
            advice += (
                " Every rank must backpropagate through a collective's result; "
                "detach the input if no gradient should pass."
            )
    return MismatchError("\n".join([f"ranks disagree in {where}", *lines, advice]), odd)
