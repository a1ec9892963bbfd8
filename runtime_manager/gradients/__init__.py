"""Between backward and the optimizer's step: accumulating, holding back and clipping gradients."""

from runtime_manager.gradients.accumulation import accumulate
from runtime_manager.gradients.clipping import clip_grad_norm_
from runtime_manager.gradients.synchronization import no_sync

__all__ = ["accumulate", "clip_grad_norm_", "no_sync"]
