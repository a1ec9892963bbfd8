"""For each launcher, a function that reads its variables and returns this process's identity."""

from runtime_manager.launchers.base import Environment, Launch, Number, token
from runtime_manager.launchers.mpi import launcher_process
from runtime_manager.launchers.nesting import (
    detect,
    is_launcher_variable,
    suggests_several_hosts,
)

__all__ = [
    "Environment",
    "Launch",
    "Number",
    "detect",
    "is_launcher_variable",
    "launcher_process",
    "suggests_several_hosts",
    "token",
]
