"""Telling whether the `for` that asked for a step is over, while something keeps its iterator.

After `for ... in bar:` with `bar = tqdm(zip(a, b))`, nothing closes the pass over `b`. A save must
still know whether the code after that loop has run.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
from types import CodeType
from typing import NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NEVER_FALL_THROUGH = "RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABS"


class Site(NamedTuple):
    """An instruction in one call of a function. A frame would keep the user's variables alive."""

    frame: int
    code: CodeType
    offset: int


def caller() -> Site | None:
    """Who called the function that calls this, past any progress bar's `__iter__`."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    while frame and frame.f_code.co_name == "__iter__":
        frame = frame.f_back
    return frame and Site(id(frame), frame.f_code, frame.f_lasti)


def is_over(made: Site | None, asked: Site | None) -> bool:
    """Whether the function that `made` an iterator is now past the `for` that `asked` it last."""
    if not made or not asked or made[:2] != asked[:2]:
        return False
    frame = inspect.currentframe()
    while frame and not (id(frame) == made.frame and frame.f_code is made.code):
        frame = frame.f_back
    after = _after_loop(made.code, made.offset, asked.offset)
    return frame is not None and _index(made.code, frame.f_lasti) in after


@functools.lru_cache(maxsize=16)
def _after_loop(code: CodeType, made: int, asked: int) -> frozenset[int]:
    """The instructions that can follow the loop's end, before the next iterator is made.

    There are none if it is no `for`, or if it may run again over the same iterator.
    """
    instructions, loop = _instructions(code), _index(code, asked)
    if instructions[loop].opname != "FOR_ITER":
        return frozenset()
    # The whole line, since it may make the iterator in either of two ways.
    line = next(number for start, stop, number in code.co_lines() if start <= made < stop)
    spans = (range(start, stop) for start, stop, number in code.co_lines() if number == line)
    found = {_index(code, offset) for span in spans for offset in span}
    left = [_index(code, instructions[loop].argval)]
    while left:
        if (index := left.pop()) not in found:
            found.add(index)
            if instructions[index].opcode in _JUMPS:
                left.append(_index(code, instructions[index].argval))
            if not instructions[index].opname.startswith(_NEVER_FALL_THROUGH):
                left.append(index + 1)
    return frozenset(() if loop in found else found)


def _index(code: CodeType, offset: int) -> int:
    """An offset may point at an instruction's prefix, or at its cache."""
    instructions = _instructions(code)
    index = bisect.bisect(instructions, offset, key=lambda each: each.offset) - 1
    while instructions[index].opname == "EXTENDED_ARG":
        index += 1
    return index


@functools.lru_cache(maxsize=16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
