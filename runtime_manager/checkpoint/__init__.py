"""Checkpoints: torch.distributed.checkpoint directories that are whole and verified, or absent.

Importing this package imports torch's, which takes a second, so the runtime does so at first use.
"""

from runtime_manager.checkpoint.checkpointer import Checkpointer
from runtime_manager.checkpoint.export import full_state_dict
from runtime_manager.checkpoint.load import Options as LoadOptions

__all__ = ["Checkpointer", "LoadOptions", "full_state_dict"]
