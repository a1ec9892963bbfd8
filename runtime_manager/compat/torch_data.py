"""The private API of torch's DataLoader."""

from __future__ import annotations

from torch.utils.data._utils import worker


def hide_worker_info() -> None:
    """Make `get_worker_info()` None in this worker, so that no dataset splits itself again."""
    worker._worker_info = None
