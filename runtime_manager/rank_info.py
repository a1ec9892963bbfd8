"""`RankInfo`. It stands alone so that ranks' messages can be read without importing torch."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RankInfo:
    """What a rank says about itself at start. Every rank must have the same `terms`."""

    rank: int
    world_size: int
    host: str
    pid: int
    terms: dict[str, str] = field(default_factory=dict)
    node: str | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    cores: str = ""  # A digest of the CPU affinity.
    address: str = ""
    port: int = 0  # Where it awaits its children in the watchdogs' tree.
    device_index: int | None = None  # Of the current device, if the user may have chosen it.

    @property
    def process(self) -> str:
        return f"host {self.host}, pid {self.pid}"
