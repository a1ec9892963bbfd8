"""An earlier commit of this package under another name, to be timed in the same processes."""

from __future__ import annotations

import contextlib
import importlib
import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NAME = "earlier_runtime"


@contextlib.contextmanager
def checked_out(commit: str | None) -> Iterator[str]:
    """Yield a folder for `start`, or nothing if there is no `commit`."""
    if commit is None:
        yield ""
        return
    archive = subprocess.check_output(
        ["git", "archive", "--format=zip", f"{commit}:runtime_manager"]
    )
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(Path(folder, NAME))
        for path in Path(folder).rglob("*.py"):
            path.write_text(path.read_text().replace("runtime_manager", NAME))
        yield folder


def runtime(folder: str, **config: Any) -> Any:
    """That commit's runtime. Started inside ours, it adopts our process group."""
    sys.path.append(folder)
    return importlib.import_module(NAME).DistributedRuntime(config)
