"""Python's own unpickler, with hooks for what a pickle calls and changes.

The public one, which is written in C, can only be told which names a pickle may use. It would let a
pickle call any class that it may name, with any arguments.
"""

from __future__ import annotations

import _compat_pickle
import pickle
from typing import Any, ClassVar


def name_in_python_3(module: str, name: str) -> tuple[str, str]:
    """torch pickles with a protocol that has the names of Python 2."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


class GuardedUnpickler(pickle._Unpickler):
    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def call(self, function: Any, args: Any) -> Any:
        raise NotImplementedError

    def before_setting_state(self, target: object) -> None:
        raise NotImplementedError

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], args)

    def _instantiate(self, kind: Any, args: Any) -> None:
        self.stack.append(self.call(kind, args))

    def _build(self) -> None:
        self.before_setting_state(self.stack[-2])
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch[pickle.REDUCE[0]] = _reduce
    dispatch[pickle.BUILD[0]] = _build
