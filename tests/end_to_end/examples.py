"""Running the scripts in `examples/` on ranks that are already started."""

import runpy
import sys
from pathlib import Path


def run_example(name, *arguments):
    path = str(Path(__file__).parents[2] / "examples" / f"{name}.py")
    sys.argv = [path, *map(str, arguments)]
    runpy.run_path(path, run_name="__main__")
