"""Reading stored tensors in part: from safetensors files, or from one of our checkpoints."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from runtime_manager.checkpoint import find
from runtime_manager.checkpoint.entries import RESERVED, Entry, key_of
from runtime_manager.checkpoint.manifest import checksum
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.records import Saved, StoredTensor
from runtime_manager.checkpoint.storage import Location
from runtime_manager.checkpoint.trust import Trust
from runtime_manager.comm import Lockstep
from runtime_manager.comm.tensors import byte_view
from runtime_manager.compat import torch_modules
from runtime_manager.errors import CheckpointError, PlacementError, list_names
from runtime_manager.modules.memory import copy_own_part

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAPPED = (
    4 << 20
)  # A file is opened anew after so many bytes, which frees the pages that were read.
_SAMPLE = 16  # Elements of each tensor that the ranks compare.


class Stored(Protocol):
    """Its `tensors` have, by key, one on meta with the stored shape and dtype."""

    tensors: dict[str, Tensor]

    def where(self, key: str) -> str: ...

    def read(self, targets: Mapping[str, Tensor]) -> None:
        """Fill each target, which may be a shard, or have another dtype."""


def import_safetensors() -> Any:
    try:
        importlib.import_module("safetensors.torch")
    except ImportError as error:
        raise ImportError(
            'safetensors is missing. Install runtime_manager with its extra: ".[safetensors]"'
        ) from error
    return importlib.import_module("safetensors")


def open_stored(call: Lockstep, given: Location) -> Stored:
    """Collective."""
    entry = _entry_in(Path(given.path)) if given.store.is_local else None
    kind = "no safetensors" if entry is None else "safetensors"
    call.require_same(f"what is in {given}", kind, "All must find the same there.", PlacementError)
    if entry is None:
        try:
            return _Checkpoint(call, given)
        except CheckpointError as error:
            if call.comm.is_in_step(error):
                raise
            raise PlacementError(f"weights has no safetensors files, and {error}") from error
    stored = _Safetensors(entry)
    advice = "Each rank reads its own part, so all need the same files."
    call.require_same(f"the tensors in {given}", stored.digest, advice, PlacementError)
    return stored


def _entry_in(path: Path) -> Path | None:
    """The file or the index that `from_pretrained` would take."""
    if not path.exists():
        raise PlacementError(
            f"{path} does not exist. Nothing is downloaded: for a model on Hugging Face's hub, "
            "pass what huggingface_hub.snapshot_download returns."
        )
    if path.is_file():
        return path
    for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
        if len(found := sorted(path.glob(pattern))) == 1:
            return found[0]
        if found:
            names = list_names([each.name for each in found])
            raise PlacementError(f"{path} has {names}, and no {INDEX}. Restore it, or pass a file.")
    if others := sorted(each.name for each in path.glob("pytorch_model*.bin")):
        raise PlacementError(
            f"{path} has only {list_names(others)}. Convert it to safetensors once, with "
            "from_pretrained and save_pretrained."
        )
    return None


class _Safetensors:
    def __init__(self, entry: Path) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._files: dict[str, Path] = {}
        self._versions: dict[Path, object] = {}
        digest = checksum()
        for file, keys in _listed(entry).items():
            with _reading(file), self._open(file) as opened:
                present = opened.keys()
            if missing := sorted(set(keys or ()) - set(present)):
                raise PlacementError(f"{file} lacks {list_names(missing)}, which {entry} lists.")
            self._files |= dict.fromkeys(own := sorted(keys or present), file)
            for key, tensor in self._each(file, own, most=64 << 10):
                self.tensors[key] = torch.empty_like(tensor, device="meta")
                digest.update(f"{key} {tensor.dtype} {tensor.shape}".encode())
                digest.update(byte_view(tensor.flatten()[:_SAMPLE]).numpy().data)
        self.digest = digest.hexdigest()

    def where(self, key: str) -> str:
        return str(self._files[key])

    def read(self, targets: Mapping[str, Tensor]) -> None:
        by_file: dict[Path, list[str]] = {}
        for key in targets:
            by_file.setdefault(self._files[key], []).append(key)
        for file, keys in by_file.items():
            for key, tensor in self._each(file, keys):
                copy_own_part(targets[key], tensor)

    def _each(
        self, file: Path, keys: list[str], most: float = 2**63
    ) -> Iterator[tuple[str, Tensor]]:
        """Tensors that map the file, of each of which the caller reads at `most` so many bytes."""
        left = keys[::-1]
        while left:
            with _reading(file), self._open(file) as opened:
                mapped = 0.0
                while left and mapped < _MAPPED:
                    tensor = opened.get_tensor(key := left.pop())
                    mapped += min(tensor.nbytes, most)
                    yield key, tensor

    def _open(self, file: Path) -> Any:
        status = os.stat(file)
        version = status.st_size, status.st_mtime_ns
        if self._versions.setdefault(file, version) != version:
            raise OSError("it has been replaced during the load")
        return import_safetensors().safe_open(file, "pt")


def _listed(entry: Path) -> dict[Path, list[str] | None]:
    if entry.suffix != ".json":
        return {entry: None}
    files: dict[Path, Any] = {}
    with _reading(entry):
        for key, name in json.loads(entry.read_bytes())["weight_map"].items():
            files.setdefault(entry.parent / name, []).append(key)
    return dict(sorted(files.items()))


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        raise PlacementError(
            f"cannot read {file}: {type(error).__name__}: {error}. If it is missing, cut or only a "
            "pointer of git-lfs, download it again."
        ) from error


class _Checkpoint:
    """The one module in it."""

    def __init__(self, call: Lockstep, given: Location) -> None:
        if (found := find.agree_on_checkpoint(call, given, missing_ok=True)[1]) is None:
            raise CheckpointError(f"there is no checkpoint in {given}.")
        self._reader = reader = Reader(*found, call.comm.device, Trust(set))
        prefix = key_of((RESERVED, "records", ""))
        names = [key.removeprefix(prefix) for key in reader.keys if key.startswith(prefix)]
        entries = [Entry(n, (n,), None, None, False) for n in names if not n.startswith(RESERVED)]
        modules = [each for each in entries if _is_module(reader, each)]
        if len(modules) != 1:
            raise PlacementError(
                f"weights must hold one module, and {found[0]} has "
                f"{list_names([each.name for each in modules]) or 'none'}. Use load_checkpoint."
            )
        saved = Saved(reader, modules[0])
        if own := saved.details.get("own"):
            raise PlacementError(
                f"each rank has saved its own {list_names(own)}. Use load_checkpoint."
            )
        stored = {key: each for key, each in saved.value.items() if isinstance(each, StoredTensor)}
        self._keys = {key: each.key for key, each in stored.items()}
        self.tensors = {
            key: torch.empty(each.shape, dtype=each.dtype, device="meta")
            for key, each in stored.items()
        }

    def where(self, key: str) -> str:
        return str(self._reader.checkpoint)

    def read(self, targets: Mapping[str, Tensor]) -> None:
        by_key = {self._keys[key]: each.detach() for key, each in targets.items()}
        self._reader.read_tensors(by_key, lambda _, target, stored: target.copy_(stored))


def _is_module(reader: Reader, entry: Entry) -> bool:
    with contextlib.suppress(CheckpointError):  # It has an object of one of the user's classes.
        record = reader.read_object((RESERVED, "records", entry.name))
        return torch_modules.is_state_dict(record["skeleton"])
    return False
