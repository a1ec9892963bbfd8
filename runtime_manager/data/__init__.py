"""Loading a dataset over several ranks, in an order that does not depend on their number."""

from runtime_manager.data.loader import DistributedLoader, MicroBatches, data_loader

__all__ = ["DistributedLoader", "MicroBatches", "data_loader"]
