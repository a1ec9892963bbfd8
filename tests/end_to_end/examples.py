"""Running the scripts in `examples/` on ranks that are already started."""

import runpy
import sys
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from runtime_manager import DistributedRuntime


def run_example(name, *arguments):
    """Return the script's exit status."""
    path = str(Path(__file__).parents[2] / "examples" / f"{name}.py")
    sys.argv = [path, *map(str, arguments)]
    with pytest.raises(SystemExit) as end:
        runpy.run_path(path, run_name="__main__")
    return end.value.code


def stop_example(name, *arguments):
    """`run_example`, with a request to stop in its first step."""
    register_optimizer_step_post_hook(lambda *_: DistributedRuntime().request_stop())
    return run_example(name, *arguments)
