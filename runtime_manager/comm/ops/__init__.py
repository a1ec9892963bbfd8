"""The collectives, as functions for `Communicator.run`.

Each says only what is particular to it. One that is differentiable names its gradient rule to
`Communicator.link`. The rules are in `gradients`, since they are made of each other's collectives.
"""
