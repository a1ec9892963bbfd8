"""The text of `DistributedRuntime.describe`."""

from runtime_manager.comm.backends.shm.segment import missing_kernel
from runtime_manager.errors import NotStartedError
from runtime_manager.lifecycle.session import Session
from runtime_manager.lifecycle.transitions import State

_PROPERTIES = (
    *("rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"),
    *("backend", "device", "collective_device", "launcher"),
    *("is_main", "is_local_main", "is_distributed", "is_running", "owns_process_group"),
)


def describe(manager: object, state: State) -> str:
    """One row for each of the manager's properties, then its transport, config and hints."""
    topology = state.topology
    rows = []
    for name in _PROPERTIES:
        try:
            value = str(getattr(manager, name))
        except NotStartedError:
            value = "found at start"
        why = dict.fromkeys(filter(None, (topology.sources.get(name), topology.origins.get(name))))
        rows.append((name, f"{value}  ({': '.join(why)})" if why else value))
    if isinstance(state, Session) and state.job.transport:
        transport = state.job.transport.summary
    else:
        transport = "chosen at start" if topology.world_size > 1 else "local"
        transport += f" ({problem})" if (problem := missing_kernel()) else ""
    rows.append(("transport", transport))
    if isinstance(state, Session) and (unwatched := state.job.unwatched()):
        rows.append(("not watched", unwatched))
    changed = state.config.model_dump(mode="json", exclude_defaults=True)
    rows.append(("config", ", ".join(f"{k}={v}" for k, v in changed.items()) or "defaults"))
    rows += [("hint", hint) for hint in topology.hints]
    return "\n".join(f"{name:19}{text}" for name, text in rows)
