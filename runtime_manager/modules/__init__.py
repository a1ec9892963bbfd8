"""Modules and batches across ranks: placement, DDP, FSDP and meshes."""
