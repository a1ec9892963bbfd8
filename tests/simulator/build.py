"""Compiles the extension module once for each version of its sources, torch and Python."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

_SOURCES = Path(__file__).with_name("native")
_CACHE = Path(__file__).with_name("build")
_FLAGS = ["-std=c++20", "-O0", "-Wall", "-Werror", "-fPIC", "-shared", "-fvisibility=hidden"]


def _compiler():
    return shutil.which(os.environ.get("CXX", "g++"))


def _library():
    home = Path(torch.__file__).resolve()  # CI reaches one environment by two names.
    key = hashlib.sha256(repr((_FLAGS, torch.__version__, home, sys.version)).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    return _CACHE / f"{key.hexdigest()[:16]}.so"


def why_unavailable():
    """What keeps the simulator from running on this machine, or None."""
    if sys.platform != "linux":
        return "the simulator needs Linux"
    if _library().exists():
        return None
    if _compiler() is None:
        return "the simulator needs a C++ compiler: install g++, or set CXX"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the simulator needs Python's headers: install python3-dev"
    return None


def build():
    """Return the library's path. Of processes that ask at once, one compiles and the rest wait."""
    library = _library()
    if library.exists():
        return library
    if reason := why_unavailable():
        raise RuntimeError(reason)
    _CACHE.mkdir(exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(library)
    return library


def _compile(library):
    home, draft = Path(torch.__file__).parent, library.with_suffix(".draft")
    command = [_compiler(), *_FLAGS, _SOURCES / "module.cpp", "-o", draft]
    command += ["-isystem", home / "include", "-isystem", sysconfig.get_path("include")]
    command += [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulator did not compile:\n{done.stderr}")
    draft.rename(library)


@functools.cache
def load():
    """Import the module, which registers the device with torch for the rest of the process."""
    spec = importlib.util.spec_from_file_location("_simulator", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
