"""Loading a dataset over several ranks, in an order that does not depend on their number.

A *source* plans each epoch's steps, `Batching` cuts those into batches, and a `Reader` fetches
those. The loader keeps the position.
"""

from runtime_manager.data.arguments import data_loader
from runtime_manager.data.batching import MicroBatches
from runtime_manager.data.loader import DistributedLoader, ids_of_parts, note_checkpoint, plan_load
from runtime_manager.data.shards import Shards

__all__ = [
    "DistributedLoader",
    "MicroBatches",
    "Shards",
    "data_loader",
    "ids_of_parts",
    "note_checkpoint",
    "plan_load",
]
