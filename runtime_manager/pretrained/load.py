"""Filling a module from stored weights, of which each rank reads only its own part."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from runtime_manager.checkpoint.manifest import checksum
from runtime_manager.checkpoint.storage import locate
from runtime_manager.comm import Lockstep
from runtime_manager.comm.tensors import byte_view
from runtime_manager.compat import transformers
from runtime_manager.errors import PlacementError, list_names
from runtime_manager.modules.memory import copy_own_part
from runtime_manager.pretrained import folder
from runtime_manager.pretrained.files import open_stored
from runtime_manager.pretrained.names import Fit
from runtime_manager.state.inventory import ModuleTensor, put_back, registered

logger = logging.getLogger("runtime_manager")

_PIECE = 1 << 20


class StoredWeights:
    """The `Weights` at a path. Making them checks that they fit the module, and is collective."""

    def __init__(
        self, path: str | os.PathLike[str], patience: float, call: Lockstep, module: nn.Module
    ) -> None:
        self._call, self._module, self._given = call, module, locate(path, patience)
        self._stored = open_stored(call, self._given)
        try:
            self._fit = Fit(module, self._stored.tensors)
        except transformers.ConversionError as error:
            raise PlacementError(
                f"{error}, in {self._stored.where(error.key)}: {error.__cause__}. Is one missing?"
            ) from error
        self.names = self._fit.names()
        self._require_fit()

    def _require_fit(self) -> None:
        tensors = _by_name(self._module)
        if not self.names:
            raise PlacementError(
                f"nothing in {self._given} fits the module. It has "
                f"{list_names(list(self._stored.tensors), 3) or 'no tensor'}, and the module has "
                f"{list_names(list(tensors), 3)}. Is it of another model?"
            )
        for name, key, shape in self._fit.shapes():
            if shape != tensors[name].shape:
                raise PlacementError(
                    f"{name!r} has the shape {list(tensors[name].shape)}, and {key!r} in "
                    f"{self._stored.where(key)} gives it {list(shape)}. Build the model as it was "
                    "when it was saved. To replace a layer, give the new one another name."
                )
        self._refuse_quantized(tensors)
        mode = transformers.init_that_changes_the_base(self._module)
        if mode and not any(".lora_" in name for name in self.names):
            raise PlacementError(
                f"init_lora_weights={mode!r} changes the base model's weights, and weights= would "
                "undo that. Build the adapter on a loaded model, and pass no weights."
            )

    def _refuse_quantized(self, tensors: dict[str, Tensor]) -> None:
        scales = {key.rpartition(".")[0]: key for key in self._fit.left_over()[1] if "scale" in key}
        for name, key, _ in self._fit.shapes() if scales else ():
            dtype, scale = self._stored.tensors[key].dtype, scales.get(key.rpartition(".")[0])
            if scale and dtype.itemsize == 1 and dtype != tensors[name].dtype:
                raise PlacementError(
                    f"{key!r} in {self._stored.where(key)} is quantized to {dtype}, and the module "
                    f"has no place for its scale {scale!r}. Use weights that are not quantized."
                )

    def untie(self, undo: ExitStack) -> None:
        """Where tied names are stored with different values. Collective."""
        module, keys = self._module, self._fit.keys
        ties = [x for x in registered(module) if len({*map(keys.get, x.names)} - {None}) > 1]
        undo.callback(put_back, module, ties)
        parted = list(map(self._other_values, ties)) if self._call.group.is_main else None
        for tie, groups in zip(ties, self._call.broadcast(parted, 0), strict=False):
            for names in groups:
                new = torch.empty_like(tie.tensor, device="meta")
                if tie.kind == "parameter":
                    new = nn.Parameter(new, tie.tensor.requires_grad)
                put_back(module, [ModuleTensor(names, new, tie.kind)])

    def _other_values(self, tie: ModuleTensor) -> list[list[str]]:
        """The names for each value but the first. Those that are not stored stay with that."""
        groups: dict[str, list[str]] = {}
        for name in filter(self._fit.keys.__contains__, tie.names):
            digest = checksum()
            for piece in self._whole(self._fit.keys[name]).flatten().split(_PIECE):
                digest.update(byte_view(piece.to(tie.tensor.dtype)).numpy().data)
            groups.setdefault(digest.hexdigest(), []).append(name)
        return list(groups.values())[1:]

    def _whole(self, key: str) -> Tensor:
        self._stored.read(
            {key: (whole := torch.empty_like(self._stored.tensors[key], device="cpu"))}
        )
        return whole

    def fill(self) -> None:
        """Once the module has its memory."""
        tensors, targets = _by_name(self._module), dict[str, Tensor]()
        once = {id(tensors[name]): (key, tensors[name]) for name, key in self._fit.keys.items()}
        for key, tensor in once.values():
            if targets.setdefault(key, tensor) is not tensor:  # As for PEFT's copy of a head.
                self._stored.read({key: tensor})
        self._stored.read(targets)
        for conversion, names in self._fit.conversions:
            results = conversion.run(self._whole)
            for name, result in names.items():
                copy_own_part(tensors[name], results[result])
            del results
        self._read_generation_config()
        folder.note_base(self._given.path)
        self._warn()

    def _read_generation_config(self) -> None:
        model, file = self._fit.model, self._given / "generation_config.json"
        if model is not None and model.can_generate() and file.store.is_local and file.is_file():
            config = transformers.generation_config_in(self._given.path)
            transformers.set_generation_config(model, config)

    def _warn(self) -> None:
        missing, unused = self._fit.left_over()
        parts = [f"does not have {list_names(missing, 10)}"] * bool(missing)
        parts += [f"has {list_names(unused, 10)}, for which the module has no place"] * bool(unused)
        if self._given.store.is_local and os.path.exists(f"{self._given.path}/{folder.ADAPTER}"):
            parts.append(f"has {folder.ADAPTER}, which is not read")
        if parts and self._call.group.is_main:
            kept = " What it lacks has the module's own values, or those from init." * bool(missing)
            logger.warning("%s %s.%s", self._given, ", and ".join(parts), kept)


def _by_name(module: nn.Module) -> dict[str, Tensor]:
    return {name: each.tensor for each in registered(module) for name in each.names}
