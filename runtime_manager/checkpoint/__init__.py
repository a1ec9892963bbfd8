"""Checkpoints: torch.distributed.checkpoint directories that are whole or absent.

Importing this package imports torch's, which takes a second, so the runtime does so at first use.
"""

from runtime_manager.checkpoint.export import full_state_dict
from runtime_manager.checkpoint.load import load_checkpoint
from runtime_manager.checkpoint.save import save_checkpoint

__all__ = ["full_state_dict", "load_checkpoint", "save_checkpoint"]
