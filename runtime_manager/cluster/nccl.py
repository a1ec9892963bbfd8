"""NCCL's own settings, and its rule that each rank needs a GPU to itself.

The rules are those of NCCL's `src/misc/param.cc`, and of `initTransportsRank` in `src/init.cc`.
"""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from runtime_manager.errors import StartupError, group_ranks, name_ranks

_SITE_FILE = "/etc/nccl.conf"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
# From here on NCCL tells GPUs apart by UUID, and has NCCL_MULTI_RANK_GPU_ENABLE.
_SHARING_VERSION = (2, 30)
# What a driver reports for a UUID that it lacks: ROCm's "GPU-XX", or all zeros or all ones. torch
# prints ROCm's text in hexadecimal, where "X" is 58, "0" is 30 and "f" is 66.
_NO_UUID = re.compile(r"(gpu)?([-x0f]|58|30|66)*|n/a|none|unknown", re.IGNORECASE)


def is_nccl(backend: str | None) -> bool:
    """Whether a backend runs on NCCL, as "nccl", "nccl2" and "nccl-lazy" do.

    It takes one name, such as `backend_for` returns, and no list like "cpu:gloo,cuda:nccl".
    """
    return backend is not None and backend.startswith("nccl")


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def setting(name: str, environ: Mapping[str, str]) -> str:
    """What NCCL will read for `name`: the variable, else the user's file, else the site's."""
    if value := environ.get(name, "").strip():
        return value
    for path in (environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), _SITE_FILE):
        if found := re.search(rf"^{name}=(.*)", _read(path), re.MULTILINE):
            return found[1].strip()
    return ""


def _sharing_enabled(environ: Mapping[str, str]) -> bool:
    return setting("NCCL_MULTI_RANK_GPU_ENABLE", environ) not in ("", "0")


def may_share_gpus(environ: Mapping[str, str]) -> bool:
    """Whether NCCL might accept two ranks on one GPU. Only the start can tell for sure."""
    return _sharing_enabled(environ) or bool(setting("NCCL_HOSTID", environ))


def gpu_identity(gpu: Any, version: tuple[int, ...] | None, environ: Mapping[str, str]) -> str:
    """Text that two ranks have in common only if NCCL would refuse them; empty if none can tell.

    `gpu` is torch's properties of the device, and `version` that of the loaded NCCL, if known.
    """
    is_old = version is not None and version < _SHARING_VERSION
    if _sharing_enabled(environ) and not is_old:
        return ""
    # Either of the two tells GPUs apart, so one that is only a placeholder does no harm.
    uuid = str(getattr(gpu, "uuid", ""))
    names = [] if _NO_UUID.fullmatch(uuid) else [uuid]
    bus = [getattr(gpu, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")]
    if any(bus) and min(bus) >= 0:
        # Old versions refuse two MIG instances of one GPU, which differ only in their UUIDs.
        # ROCm's partitions of a GPU look alike here, but differ in a part that torch leaves out.
        if is_old and not torch.version.hip:
            names.clear()
        names.append("bus id {:04x}:{:02x}:{:02x}".format(*bus))
    host = setting("NCCL_HOSTID", environ) or f"{socket.gethostname()} {_read(_BOOT_ID)}".strip()
    return f"{', '.join(names)} on {host}" if names else ""


def check_own_gpus(identities: Sequence[str]) -> None:
    """Name the ranks that share a GPU, where NCCL would hang or fail obscurely."""
    for identity, ranks in group_ranks(enumerate(identities)).items():
        if identity and len(ranks) > 1:
            raise StartupError(
                f"{name_ranks(ranks)} are on one GPU ({identity}), and NCCL needs a GPU for each. "
                'Start fewer ranks, check CUDA_VISIBLE_DEVICES, or share it with backend="gloo". '
                "From version 2.30, NCCL shares a GPU if NCCL_MULTI_RANK_GPU_ENABLE=1.",
                ranks,
            )
