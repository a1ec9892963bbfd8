"""Replacing the export in a folder, so that a reader finds the old one or the new, and no mix.

A reader begins at one file, the index or the only file of weights. All else is moved in first,
under names that the old export does not use, and that file last.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runtime_manager.checkpoint.storage import sync
from runtime_manager.pretrained.files import INDEX, SINGLE

ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CONFIGS = "config.json", "generation_config.json"
_ENTRIES = INDEX, SINGLE, ADAPTER  # Of the first two, the second wins.
_PART = re.compile(r"model(-[0-9a-f]{8})?-\d{5}-of-\d{5}\.safetensors")
_STAGING = ".export-"

_bases: set[Path] = set()


def note_base(path: str) -> None:
    """A model has been filled from there, so an adapter of it must leave those weights alone."""
    found = Path(path).absolute()
    _bases.add((found.parent if found.is_file() else found).resolve())


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden directory in `folder`, which takes the place of any that a kill has left."""
    folder.mkdir(parents=True, exist_ok=True)
    for each in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(each, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=_STAGING, dir=folder, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def names_of_parts(folder: Path, count: int) -> list[str]:
    if count == 1:
        return [SINGLE]
    ends = [f"-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    is_taken = any((folder / f"model{end}").exists() for end in ends)
    stem = f"model-{secrets.token_hex(4)}" if is_taken else "model"
    return [stem + end for end in ends]


def commit(staged: Path, folder: Path) -> None:
    new = {each.name for each in staged.iterdir() if each.is_file()} - {"README.md"}
    for inner in filter(Path.is_dir, staged.iterdir()):  # PEFT's, for adapters with other names.
        (folder / inner.name).mkdir(exist_ok=True)
        commit(inner, folder / inner.name)
    if not (entries := [each for each in _ENTRIES if each in new]):
        return
    stale = _earlier(folder, staged, entries[0]) - new
    mode = staged.parent.stat().st_mode & 0o666
    for name in new:
        (staged / name).chmod(mode)  # safetensors lets only the owner read its files.
        sync(staged / name)
    configs = new & {*_CONFIGS, _ADAPTER_CONFIG}
    for name in new - configs - {*entries}:
        os.replace(staged / name, folder / name)
    changed = [name for name in configs if not _are_equal(staged / name, folder / name)]
    if changed or stale & {*_CONFIGS, _ADAPTER_CONFIG}:  # Old weights must not meet new configs.
        _remove(folder, [each for each in _ENTRIES if each in stale or each in new])
        _remove(folder, [each for each in stale if not _PART.fullmatch(each)])
    for name in (*changed, *entries):
        os.replace(staged / name, folder / name)
    sync(folder)
    _remove(folder, sorted(stale, key=lambda name: name not in _ENTRIES))


def _earlier(folder: Path, staged: Path, entry: str) -> set[str]:
    """The files there that belong to an export."""
    ours = {*_ENTRIES, _ADAPTER_CONFIG}
    if entry == ADAPTER:
        base = json.loads((staged / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        if folder.resolve() in (*_bases, base and Path(base).resolve()):
            return set()  # The adapter needs those weights.
    if entry == ADAPTER or (staged / _CONFIGS[0]).exists():
        ours.update(_CONFIGS)
    return {name for name in os.listdir(folder) if name in ours or _PART.fullmatch(name)}


def _are_equal(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _remove(folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
