"""One small reader a launcher: environment in, identity out."""

from runtime_manager.cluster.launchers.base import Environment, Launch, Number, token
from runtime_manager.cluster.launchers.hostlist import HostList
from runtime_manager.cluster.launchers.mpi import launcher_process
from runtime_manager.cluster.launchers.nesting import detect, is_launcher_variable
from runtime_manager.cluster.launchers.plain import LAUNCH_VARIABLE

__all__ = [
    "LAUNCH_VARIABLE",
    "Environment",
    "HostList",
    "Launch",
    "Number",
    "detect",
    "is_launcher_variable",
    "launcher_process",
    "token",
]
