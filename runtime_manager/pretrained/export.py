"""`export_safetensors`: the main rank gathers and writes a model's weights, a file at a time."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import pydantic
import torch
from torch import Tensor, nn

from runtime_manager.checkpoint.call import await_devices, explained, without_autograd
from runtime_manager.checkpoint.export import agreed_state, copy_to_main
from runtime_manager.checkpoint.memory import is_stored_as_tensor, memory_of
from runtime_manager.checkpoint.storage import locate
from runtime_manager.comm import Group, Lockstep
from runtime_manager.comm.buckets import runs
from runtime_manager.compat import transformers
from runtime_manager.compat.torch_fsdp import fsdp_units
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.modules import stale
from runtime_manager.pretrained import files, folder
from runtime_manager.state import wrappers

_SIZE = pydantic.TypeAdapter(pydantic.ByteSize)


@without_autograd()
def export_safetensors(
    world: Group,
    path: str | os.PathLike[str],
    model: nn.Module,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
) -> Path:
    if isinstance(model, nn.Module):
        stale.refuse(fsdp_units(model))
    call = Lockstep(world, "export_safetensors", error=CheckpointError)

    def export() -> Path:
        target, most = _check(path, dtype, max_shard_size)
        call.require_same("the arguments", f"dtype={dtype}, max_shard_size={most}")
        state, plain = agreed_state(call, model), wrappers.unwrap(model)
        _refuse_unreadable(plain, state)
        with explained(f"cannot export to {target}"), contextlib.ExitStack() as stack:
            staged = None
            if world.is_main:
                files.import_safetensors()
                staged = stack.enter_context(folder.staging(target))
            writer = _Writer(call, staged, dtype)
            if transformers.is_peft_model(plain):
                writer.adapter(plain, state)
            else:
                writer.model(plain, state, target, most)
            call.barrier()
            if staged:
                folder.commit(staged, target)
        return target

    return call.run(export)


def _check(path: str | os.PathLike[str], dtype: object, size: object) -> tuple[Path, int]:
    if not (target := locate(path, 0)).store.is_local:
        raise ValueError(f"path must be a directory on a disk, not {path!r}. Upload it afterwards.")
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    with contextlib.suppress(pydantic.ValidationError):
        if (most := int(_SIZE.validate_python(size))) > 0:
            return Path(target.path), most
    raise ValueError(
        f'max_shard_size must be a number of bytes or a text like "5GB", not {size!r}.'
    )


def _refuse_unreadable(model: nn.Module, state: dict[str, Any]) -> None:
    if others := [key for key, each in state.items() if not is_stored_as_tensor(each)]:
        raise CheckpointError(
            f"safetensors holds only plain tensors, and not {list_names(others)}. Use "
            "save_checkpoint, or full_state_dict and torch.save."
        )
    if transformers.is_model(model) and transformers.has_adapters(model):
        raise CheckpointError(
            "this model has adapters in it, so from_pretrained would not find its weights. Pass "
            "the model that get_peft_model has returned."
        )


class _Writer:
    """All ranks call its methods. Only the main one has a directory."""

    def __init__(self, call: Lockstep, staged: Path | None, dtype: torch.dtype | None) -> None:
        self._call, self._staged, self._dtype = call, staged, dtype

    def model(self, model: nn.Module, state: dict[str, Tensor], target: Path, most: int) -> None:
        for name, other in transformers.tied_again(model).items():
            if {name, other} <= state.keys() and memory_of(state[name]) == memory_of(state[other]):
                del state[name]
        keys, index = list(state), dict[str, str]()
        sizes = [each.numel() * self._dtype_of(each).itemsize for each in state.values()]
        parts = self._call.broadcast([keys[run] for run in runs(sizes, most)] or [[]], 0)
        for name, part in zip(folder.names_of_parts(target, len(parts)), parts, strict=True):
            index |= dict.fromkeys(part, name)
            tensors = self._gather({key: state[key] for key in part})
            if self._staged:
                files.import_safetensors().torch.save_file(
                    tensors, self._staged / name, {"format": "pt"}
                )
            del tensors
        if self._staged and len(parts) > 1:
            contents = {"metadata": {"total_size": sum(sizes)}, "weight_map": index}
            (self._staged / files.INDEX).write_text(json.dumps(contents, indent=2) + "\n")
        if self._staged and transformers.is_model(model):
            floats = (self._dtype_of(x) for x in model.parameters() if x.is_floating_point())
            name = type(model).__name__.removeprefix("FSDP" if model in fsdp_units(model) else "")
            transformers.save_configs(model, str(self._staged), name, next(floats, None))

    def adapter(self, model: Any, state: dict[str, Tensor]) -> None:
        """PEFT chooses among stand-ins, so that only what it writes is gathered."""
        is_prompt = any(each.is_prompt_learning for each in model.peft_config.values())
        if is_prompt and any(map(is_dtensor, model.prompt_encoder.parameters())):
            raise CheckpointError("PEFT cannot save a prompt that is sharded. Train it under DDP.")
        empty = {k: torch.empty(x.shape, dtype=x.dtype, device="meta") for k, x in state.items()}
        chosen = set(map(id, transformers.adapter_state(model, empty))) if self._staged else set()
        adapters = model.peft_config.keys()
        keys = [k for k, x in empty.items() if id(x) in chosen or adapters & {*k.split(".")}]
        tensors = self._gather({key: state[key] for key in self._call.broadcast(keys, 0)})
        if self._staged:
            model.save_pretrained(str(self._staged), state_dict=empty | tensors)

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def _gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor | None]:
        dtypes = {key: self._dtype_of(each) for key, each in tensors.items()}
        targets: dict[str, Any] = dict.fromkeys(tensors)
        if self._staged:
            # One block, since the system would not get back what many smaller ones had taken.
            keys = sorted(tensors, key=lambda key: -dtypes[key].itemsize)  # So each is aligned.
            sizes = [tensors[key].numel() * dtypes[key].itemsize for key in keys]
            parts = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu").split(sizes)
            for key, part in zip(keys, parts, strict=True):
                targets[key] = part.view(dtypes[key]).view(tensors[key].shape)
        copy_to_main(self._call, [(x, dtypes[key], targets[key]) for key, x in tensors.items()])
        await_devices(self._call)
        return targets
