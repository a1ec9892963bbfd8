"""Checked collectives. A call flows one way: flatten, describe, agree, move, rebuild."""

from runtime_manager.collectives.calls import signature
from runtime_manager.collectives.channel import Channel
from runtime_manager.collectives.group import (
    Collectives,
    Group,
    channel_of,
    compare,
    find_flag,
    overwrite,
)
from runtime_manager.collectives.reducing import reduce_value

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
