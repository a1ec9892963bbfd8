"""Keeping the training step of a wrapped model right, or saying why it is not.

Two rules are checked. All ranks' collectives are about the same parameters, which `order` sees to
under FSDP. And the replicas stay equal, which `replicas` sees to under DDP.
"""
