"""A SageMaker training job with no distribution option: one process on each host."""

from __future__ import annotations

import json

from runtime_manager.errors import ConfigError
from runtime_manager.launchers.base import Environment, Hosts, Launch, Number


def read_sagemaker(env: Environment) -> Launch | None:
    text, current = env.text("SM_HOSTS"), env.text("SM_CURRENT_HOST")
    if text is None or current is None or env.text("RANK", "WORLD_SIZE"):
        return None

    def hosts() -> list[str]:
        try:
            names = json.loads(text)
        except ValueError:
            names = None
        if not isinstance(names, list) or current not in names:
            raise ConfigError(
                f"SM_HOSTS={text!r} is not a JSON list that holds SM_CURRENT_HOST={current!r}. "
                "Correct them, or set RANK and WORLD_SIZE."
            )
        return [str(name) for name in names]

    origin = f"SM_HOSTS={text}"
    return Launch(
        "sagemaker",
        rank=Number(f"SM_CURRENT_HOST={current} in {origin}", lambda: hosts().index(current)),
        world_size=Number(origin, lambda: len(hosts())),
        hosts=Hosts(origin, lambda: tuple(hosts()[:1])),
    )
