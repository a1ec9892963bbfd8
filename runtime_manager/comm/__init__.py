"""Checked collectives. A call flows one way: flatten, describe, agree, move, rebuild."""

from runtime_manager.comm.calls import signature
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.group import (
    Collectives,
    Group,
    channel_of,
    compare,
    find_flag,
    overwrite,
)
from runtime_manager.comm.reducing import reduce_value

__all__ = [
    "Channel",
    "Collectives",
    "Group",
    "channel_of",
    "compare",
    "find_flag",
    "overwrite",
    "reduce_value",
    "signature",
]
