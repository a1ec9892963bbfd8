"""The variables in which schedulers, operators and job scripts count a job's hosts."""

from __future__ import annotations

import re
from collections.abc import Mapping

from runtime_manager.environ import clean

# As in PET_NNODES, SLURM_JOB_NUM_NODES, SM_HOST_COUNT, or a script's own NNODES.
_NAME = re.compile(
    r"(\w+_)?(NNODES|NUM_NODES|NUM_MACHINES|NODE_COUNT|HOST_COUNT)|GROUP_WORLD_SIZE", re.IGNORECASE
)
_COUNT = re.compile(r"(?:[0-9]+:)?([0-9]{1,18})")  # An elastic job has MIN:MAX.


def is_variable(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def exceeds_one(environ: Mapping[str, str]) -> bool:
    counts = (_COUNT.fullmatch(clean(environ[name])) for name in filter(is_variable, environ))
    return any(count and int(count[1]) > 1 for count in counts)
