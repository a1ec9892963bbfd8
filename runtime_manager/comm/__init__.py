"""Checked collectives: `Group` has the methods, `Communicator` the protocol, `ops` the rest."""

from runtime_manager.comm import gradients  # noqa: F401  It registers the gradient rules.
from runtime_manager.comm.communicator import Communicator
from runtime_manager.comm.group import Collectives, Group, communicator_of
from runtime_manager.comm.lockstep import Lockstep, lockstep
from runtime_manager.comm.signature import Signature

__all__ = [
    "Collectives",
    "Communicator",
    "Group",
    "Lockstep",
    "Signature",
    "communicator_of",
    "lockstep",
]
