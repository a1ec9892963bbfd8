"""An earlier commit of this package under another name, to be timed in the same processes."""

from __future__ import annotations

import contextlib
import importlib
import io
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import runtime_manager

NAME = "earlier_runtime"
INSTALLED = "installed"  # In place of a commit, for a second runtime with other settings.


@contextlib.contextmanager
def checked_out(commit: str | None) -> Iterator[str]:
    """Yield a folder for `start`, or nothing if there is no `commit`."""
    if commit is None:
        yield ""
        return
    with tempfile.TemporaryDirectory() as folder:
        target, installed = Path(folder, NAME), Path(runtime_manager.__file__).parent
        if commit == INSTALLED:
            shutil.copytree(installed, target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            command = ["git", "archive", "--format=zip", f"{commit}:runtime_manager"]
            zipfile.ZipFile(io.BytesIO(subprocess.check_output(command))).extractall(target)
            for kernel in installed.rglob("*.so"):  # So the commit must have the same C.
                shutil.copy(kernel, target / kernel.relative_to(installed))
        for path in target.rglob("*.py"):
            path.write_text(path.read_text().replace("runtime_manager", NAME))
        yield folder


def runtime(folder: str, **config: Any) -> Any:
    """That commit's runtime. Started inside ours, it adopts our process group."""
    sys.path.append(folder)
    return importlib.import_module(NAME).DistributedRuntime(config)
