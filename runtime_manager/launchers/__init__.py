"""For each launcher, a function that reads its variables and returns this process's identity."""

from runtime_manager.launchers.base import Environment, Launch, Number, token
from runtime_manager.launchers.mpi import launcher_process
from runtime_manager.launchers.nesting import detect, launcher_variables, suggests_several_hosts

__all__ = [
    "Environment",
    "Launch",
    "Number",
    "detect",
    "launcher_process",
    "launcher_variables",
    "suggests_several_hosts",
    "token",
]
