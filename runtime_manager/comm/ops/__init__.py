"""The collectives, as functions for `Communicator.run`.

Each says only what is particular to it. One that is differentiable is handed its gradient rule,
from `gradients`, since the rules are made of each other's collectives.
"""
