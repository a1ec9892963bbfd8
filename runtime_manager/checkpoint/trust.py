"""What a load may build from a pickle, so that it runs no code that the files choose.

Some classes and functions may be called. Others may only be named: an object of such a class is
made without its constructor, and gets its attributes back.
"""

from __future__ import annotations

import collections
import copyreg
import dataclasses
import enum
import functools
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from runtime_manager import nested
from runtime_manager.compat import pickles, torch_checkpoint
from runtime_manager.errors import CheckpointError

_STANDARD = {
    module: frozenset(names.split())
    for module, names in {
        "builtins": "bool bytearray bytes complex dict Ellipsis float frozenset int list object "
        "range set slice str tuple",
        "_codecs": "encode",
        "_operator": "or_",  # Some Pythons pickle a combination of flags with it.
        "argparse": "Namespace",
        "array": "array _array_reconstructor",
        "collections": "ChainMap Counter defaultdict deque OrderedDict UserDict UserList "
        "UserString",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "pathlib": "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath",
        "random": "Random",
        "types": "SimpleNamespace",
        "uuid": "UUID",
        "zoneinfo": "ZoneInfo ZoneInfo._unpickle",
        "numpy": "dtype matrix ndarray recarray record",
        "numpy.rec": "recarray",
        "numpy.core.multiarray": "_reconstruct scalar",
        "numpy.core._internal": "_convert_to_stringdtype_kwargs",
        "numpy.ma": "MaskedArray _mareconstruct",
        "numpy.random": "Generator RandomState MT19937 PCG64 PCG64DXSM Philox SFC64 SeedSequence "
        "__pyx_unpickle_SeedSequence __bit_generator_ctor __generator_ctor __randomstate_ctor",
        "torch": "Generator",
    }.items()
}
# The modules inside these packages differ by version.
_INNER = re.compile(r"(pathlib|zoneinfo|numpy\.ma|numpy\.random|torch(?=\._C$))(\.\w+)?")
_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType
_VALUES = torch.dtype, torch.layout, torch.memory_format, torch.qscheme, enum.Enum
_CONTAINERS: tuple[Any, ...] = (
    collections.OrderedDict,
    collections.Counter,
    collections.defaultdict,
    collections.deque,
    set,
)
_NEW = vars(copyreg)["__newobj__"]


def is_code(value: object) -> bool:
    return issubclass(kind := type(value), _CODE) or hasattr(kind, "__code__")  # As Cython's have.


def name_of(value: Any) -> str:
    owner = value if hasattr(value, "__qualname__") else type(value)
    bound_to = getattr(owner, "__self__", None)  # A method that is written in C has no module.
    kind = bound_to if isinstance(bound_to, type) else type(bound_to)
    module = getattr(owner, "__module__", None) or kind.__module__
    return f"{module}.{owner.__qualname__}"


def _is_standard(module: str, name: str) -> bool:
    module = inner[1] if (inner := _INNER.fullmatch(module)) else module.replace("._core", ".core")
    is_result = module == "torch.return_types" and isinstance(_imported(module, name), type)
    return is_result or name in _STANDARD.get(module, ())


def _container_base(kind: Any) -> Any:
    """The standard container whose constructor may stand in for that of a class; else None."""
    for base in _CONTAINERS if isinstance(kind, type) else ():
        keeps_attributes = base not in (collections.Counter, collections.defaultdict)
        if issubclass(kind, base) and (keeps_attributes or kind.__init__ is base.__init__):
            return base if kind.__reduce__ is base.__reduce__ else None
    return None


def classes_in(values: Iterable[Any], opener: nested.Opener) -> set[Any]:
    """The classes of all that `opener` finds in them, and the functions and classes among it."""
    parts = nested.parts(list(values), lambda part: None if is_code(part) else opener(part))
    return {part if is_code(part) else type(part) for part in parts}


class Trust:
    """`held` gives the classes and functions in the state. It is called only if need be."""

    def __init__(self, held: Callable[[], set[Any]]) -> None:
        self._held = functools.cache(held)
        self._of_torch = torch_checkpoint.safe_globals()
        self._ids_of_torch = set(map(id, self._of_torch.values()))

    def _is_callable(self, value: Any) -> bool:
        if id(value) in self._ids_of_torch:
            return True
        if isinstance(value, type) and issubclass(value, enum.Enum | np.generic):
            return True
        if not hasattr(value, "__qualname__"):
            return False
        own = value.__qualname__
        return _is_standard(name_of(value).removesuffix(f".{own}"), own)

    def may_name(self, value: Any) -> bool:
        if isinstance(value, _VALUES) or value is getattr or self._is_callable(value):
            return True
        if isinstance(value, type):
            is_named_tuple = issubclass(value, tuple) and hasattr(value, "_fields")
            is_layer = issubclass(value, nn.Module) and value.__module__.startswith("torch.nn.mod")
            if is_named_tuple or is_layer or dataclasses.is_dataclass(value):
                return True
        return is_code(value) and value in self._held()

    def may_call(self, function: Any, args: Any) -> bool:
        if function is getattr:  # As for a class inside a class.
            is_inner = len(args) == 2 and isinstance(args[0], type)
            return is_inner and self.may_name(getattr(args[0], args[1], None))
        if function is torch_checkpoint.rebuild_subclass:
            return self._is_callable(args[0]) and self.may_call(args[0], args[2])
        if function is _NEW or (_container_base(function) and function not in _CONTAINERS):
            return True
        passes_code = any(callable(each) and not self._is_callable(each) for each in args)
        return self._is_callable(function) and (
            function is collections.defaultdict or not passes_code
        )

    def reduce_and_check(self, value: Any) -> tuple[Any, list[str]]:
        """For a pickler: the value's own reduction if it has one, and what a load would refuse."""
        kind: Any = type(value)
        if is_code(value) and kind is not types.MethodType:
            is_fine = value is _NEW or name_of(value) in self._of_torch or self.may_name(value)
            return NotImplemented, [] if is_fine else [name_of(value)]
        is_usual = (kind.__reduce_ex__, kind.__reduce__) == (
            object.__reduce_ex__,
            object.__reduce__,
        )
        if is_usual or kind in copyreg.dispatch_table or isinstance(value, _VALUES):
            return NotImplemented, []
        if isinstance(reduced := value.__reduce_ex__(2), str):  # The name of a global.
            return reduced, [] if value is Ellipsis or self.may_name(value) else [name_of(value)]
        return reduced, [] if self.may_call(*reduced[:2]) else [name_of(value)]

    @functools.cached_property
    def unpickler(self) -> type:
        trust, of_torch, is_callable = self, self._of_torch, self._is_callable

        class Unpickler(pickles.GuardedUnpickler):
            def find_class(self, module: str, name: str) -> Any:
                module, name = pickles.name_in_python_3(module, name)
                if _is_standard(module, name):
                    return super().find_class(module, name)
                found = of_torch.get(f"{module}.{name}") or _imported(module, name)
                if found is None or not trust.may_name(found):
                    raise refusal(f"{module}.{name}")
                return found

            def call(self, function: Any, args: Any) -> Any:
                if not (isinstance(args, tuple | list) and trust.may_call(function, args)):
                    is_inner = function is getattr and len(args) == 2
                    raise refusal(
                        f"{name_of(args[0])}.{args[1]}" if is_inner else name_of(function)
                    )
                if base := not is_callable(function) and _container_base(function):
                    base.__init__(made := base.__new__(function, *args), *args)
                    return made
                return function(*args)

            def before_setting_state(self, target: object) -> None:
                if is_code(target) or isinstance(target, enum.Enum):
                    raise refusal(f"a change to {name_of(target)}")

        return Unpickler


def _imported(module: str, name: str) -> Any:
    """It imports nothing, and asks no module's `__getattr__`, since either would run code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def refusal(name: str) -> CheckpointError:
    return CheckpointError(
        f"it needs {name}, which a load does not build by default, since that could run any code. "
        "If you trust the checkpoint, pass weights_only=False. For a class of your own with no "
        "__reduce__, it is also enough to have an object of it in the state."
    )
