"""Run a command's function on ranks, whoever starts them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from runtime_manager.errors import ConfigError
from runtime_manager.launchers import Environment, detect
from runtime_manager.spawn import launch

T = TypeVar("T")


def check_nproc(nproc: int | None) -> None:
    """Refuse `--nproc` under a launcher: each of its ranks would run a whole job of its own."""
    if nproc is None:
        return
    size = Environment(os.environ).count("RUNTIME_MANAGER_WORLD_SIZE")
    size = size or detect(os.environ).world_size
    if size and size.get() > 1:
        raise ConfigError(
            f"--nproc starts ranks of its own, but a launcher has already started these "
            f"({size.origin}); drop --nproc, or the launcher"
        )


def run_on_ranks(
    fn: Callable[..., T], *args: object, nproc: int | None, defaults: dict[str, Any]
) -> T:
    """Return `fn(manager, *args)` of this process, or with `nproc` that of the first new rank."""
    # A field that is set outranks the user's variable, which a mere default must not.
    given = {name.upper() for name, value in os.environ.items() if value.strip()}
    config = {k: v for k, v in defaults.items() if f"RUNTIME_MANAGER_{k.upper()}" not in given}
    if nproc is not None:
        return launch(fn, *args, nproc=nproc, config=config)[0]

    from runtime_manager.runtime import DistributedRuntime

    with DistributedRuntime(config) as manager:
        return fn(manager, *args)
