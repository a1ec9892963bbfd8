"""Carry functions and values to a rank and back, so that names mean the same on both sides."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from runtime_manager.compat.cpython import SOURCE_CACHE

# In a rank: what the caller's `__main__` defined, by name.
_from_main: dict[str, object] = {}


def _name_in_main(obj: object) -> str | None:
    if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
        name = obj.__qualname__
        if getattr(sys.modules["__main__"], name, None) is obj:
            return name
    return None


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: dict[str, object] = {}
        self.sources: dict[str, Any] = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file name, and a notebook's source is only in this cache.
            if len(source := SOURCE_CACHE.get(obj.co_filename, ())) > 1:
                self.sources[obj.co_filename] = source
            return marshal.loads, (marshal.dumps(obj),)
        if name := _name_in_main(obj):
            self.from_main[name] = obj
        return super().reducer_override(obj)


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        # By name: a class that came back by value would overwrite the methods of the original.
        if _name_in_main(obj) in _from_main:
            return NotImplemented
        return super().reducer_override(obj)


def dump_call(call: object) -> bytes:
    file = io.BytesIO()
    pickler = _CallPickler(file)
    pickler.dump(call)
    pickler.dump((dict(pickler.from_main), dict(pickler.sources)))
    return file.getvalue()


def load_call(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    call = unpickler.load()
    from_main, sources = unpickler.load()
    SOURCE_CACHE.update(sources)
    _from_main.update(from_main)
    # Plain pickle, in `torch.save` and object collectives, looks a script's classes up here.
    vars(sys.modules["__main__"]).update(_from_main)
    return call


def dump_result(result: object) -> bytes:
    file = io.BytesIO()
    _ResultPickler(file).dump(result)
    return file.getvalue()


def loaded_specs() -> dict[str, ModuleSpec]:
    """Return the spec of each imported module, without waking those that load lazily."""
    specs = {
        name: object.__getattribute__(module, "__dict__").get("__spec__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType)
    }
    return {name: spec for name, spec in specs.items() if spec is not None and spec.name == name}


def module_files() -> dict[str, str | None]:
    """Map the caller's modules to their source files; a package without one maps to `None`."""
    return {
        name: spec.origin
        for name, spec in loaded_specs().items()
        if (spec.origin is None or spec.origin.endswith(".py")) and not name.startswith("torch.")
    }


class CallerModules:
    """The finder of last resort, for modules that the caller loaded from a path, as pytest does."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if file := self._files.get(name):
            return spec_from_file_location(name, file)
        if any(file and other.startswith(f"{name}.") for other, file in self._files.items()):
            return ModuleSpec(name, None, is_package=True)
        return None
