"""Which stored tensors fill which of a module's. Nothing here reads values or communicates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runtime_manager.compat import torch_modules, transformers
from runtime_manager.compat.transformers import Conversion
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import ModuleTensor, overlapping, registered

_OF_PEFT = "base_model.model."


class Fit:
    """Names are the module's, with any wrappers in them, and keys are the files'.

    Attributes:
        keys: By name, the key that has its very values.
        conversions: For the other names that are stored. Each comes with the names for its results.
        model: The one of transformers that the files are about, if there is one.
    """

    def __init__(self, module: nn.Module, stored: Mapping[str, Tensor]) -> None:
        remove_wrappers, unsaved = wrappers.prefix_remover(module), torch_modules.unsaved(module)
        self._entries = [each for each in registered(module) if id(each.tensor) not in unsaved]
        self._plain = {name: remove_wrappers(name) for each in self._entries for name in each.names}
        self._stored = stored
        models = transformers.models_in(module)
        self.model: Any
        path, self.model = models.popitem() if len(models) == 1 else ("", None)
        prefix = f"{remove_wrappers(path)}.".lstrip(".")
        if self.model is None and transformers.is_peft_model(module):
            prefix = _OF_PEFT
        self._in_base = {
            name: transformers.without_peft(plain).removeprefix(prefix)
            for name, plain in self._plain.items()
            if plain.startswith(prefix)
        }
        # Files of the whole module, as a checkpoint is, also have what is around the base model.
        exact = {name: plain for name, plain in self._plain.items() if plain in stored}
        is_whole = bool(prefix) and not exact.keys().isdisjoint(self._in_base)
        rest = {key: stored[key] for key in stored.keys() - (exact.values() if is_whole else ())}
        keys: dict[str, str] = {key: key for key in rest}
        conversions: list[Conversion] = []
        if self.model is not None:
            keys, conversions = transformers.fit(self.model, rest, set(self._in_base.values()))
        self.keys = {name: keys[base] for name, base in self._in_base.items() if base in keys}
        taken = {*self.keys.values(), *(key for each in conversions for key in each.keys)}
        self.keys |= {name: key for name, key in exact.items() if key not in taken}
        self._follow_ties()
        names_of: dict[str, list[str]] = {}
        for name in self._in_base.keys() - self.keys.keys():
            names_of.setdefault(self._in_base[name], []).append(name)
        self.conversions = [
            (each, {name: base for base in each.names for name in sorted(names_of.get(base, ()))})
            for each in conversions
        ]

    def _follow_ties(self) -> None:
        """Give a key to another view of a stored tensor, and to PEFT's copy of a tied one."""

        def origin(name: str) -> tuple[bool, str]:
            """A name around the base model may be the same as one within it."""
            return name in self._in_base, self._in_base.get(name, name)

        by_origin: dict[tuple[bool, str], str] = {}
        views: dict[object, list[ModuleTensor]] = {}
        for number, group in enumerate(overlapping(self._entries)):
            for each in group:
                layout = each.tensor.storage_offset(), each.tensor.shape, each.tensor.stride()
                views.setdefault((number, layout), []).append(each)
        for group in views.values():
            names = [name for each in group for name in each.names]
            if key := next(filter(None, map(self.keys.get, names)), None):
                by_origin |= dict.fromkeys(map(origin, names), key)
        for each in self._entries:
            if origin(each.name) in by_origin and self.keys.keys().isdisjoint(each.names):
                self.keys[each.name] = by_origin[origin(each.name)]

    def names(self) -> set[str]:
        return {*self.keys, *(name for _, names in self.conversions for name in names)}

    def shapes(self) -> list[tuple[str, str, Any]]:
        """For each name, a key that fills it, and the shape that it gets."""
        found = [(name, key, self._stored[key].shape) for name, key in self.keys.items()]
        for conversion, names in self.conversions:
            results = conversion.run(self._stored.__getitem__)
            found += [(name, conversion.keys[0], results[x].shape) for name, x in names.items()]
        return found

    def left_over(self) -> list[list[str]]:
        """The names that are not stored, and the keys that are not used."""
        names = self.names()
        kept = [each.name for each in self._entries if names.isdisjoint(each.names)]
        missing = {self._in_base.get(name, self._plain[name]) for name in kept}
        used = {*self.keys.values(), *(key for each, _ in self.conversions for key in each.keys)}
        found = [missing, self._stored.keys() - used]
        if self.model is not None:
            found = transformers.worth_naming(self.model, *found)
        return list(map(sorted, found))
