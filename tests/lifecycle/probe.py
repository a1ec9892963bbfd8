"""In a module of its own, so that a spawned worker imports little."""

from runtime_manager import DistributedRuntime, NotStartedError


class Probe:
    """A dataset whose one item is what the runtime looks like in the process that loads it."""

    def __init__(self, manager):
        self.manager = manager

    def __len__(self):
        return 1

    def __getitem__(self, index):
        manager, refusals = self.manager, 0
        for call in (manager.start, manager.barrier):
            try:
                call()
            except NotStartedError as error:
                refusals += "DataLoader worker" in str(error)
        return [manager.rank, manager.world_size, manager is DistributedRuntime(), refusals]
