"""Durations, as people and schedulers write them."""

from __future__ import annotations

import math
import numbers
import re
from datetime import timedelta

_SECONDS = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
_CLOCK = r"(?:(\d+)(?:-| days?, ))?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"
_ISO = r"p(?:(\d+)d)?(?:t(?:(\d+)h)?(?:(\d+)m)?(?:(\d+(?:\.\d+)?)s)?)?"
_LONGEST = timedelta(days=36500)  # torch counts a deadline in 64-bit nanoseconds


def _seconds(value: object) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    if isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", text):
            return float(text)
        if parts := re.fullmatch(_CLOCK, text) or re.fullmatch(_ISO, text):
            days, hours, minutes, seconds = map(float, parts.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        amounts = re.findall(_AMOUNT, text)
        if re.fullmatch(f"(?:{_AMOUNT})+", text) and all(unit in _SECONDS for _, unit in amounts):
            return sum(float(amount) * _SECONDS[unit] for amount, unit in amounts)
    # "01:30" ends here too: it is minutes and seconds to Slurm, and hours and minutes to LSF.
    raise ValueError('expected seconds, a timedelta, or text like "90s", "30m" or "01:30:00"')


def to_duration(value: object) -> timedelta:
    seconds = _seconds(value)
    if not 1e-6 <= seconds <= _LONGEST.total_seconds():
        raise ValueError("a duration must be positive, and at most 100 years")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)
