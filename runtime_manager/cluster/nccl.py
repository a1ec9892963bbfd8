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

from runtime_manager.errors import StartupError, group_ranks, name_ranks

_SITE_FILE = "/etc/nccl.conf"
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
# From here on NCCL tells GPUs apart by UUID, and has NCCL_MULTI_RANK_GPU_ENABLE.
_SHARING_VERSION = (2, 30)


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
    """Text that two ranks have in common only if NCCL would refuse them; empty if it never would.

    `gpu` is torch's properties of the device, and `version` that of the loaded NCCL, if known.
    """
    if version is not None and version < _SHARING_VERSION:
        # The MIG instances of a GPU have one bus id, so these versions refuse them too.
        name = f"bus id {gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    elif _sharing_enabled(environ) or not hasattr(gpu, "uuid"):
        return ""
    else:
        name = str(gpu.uuid)
    host = setting("NCCL_HOSTID", environ) or f"{socket.gethostname()} {_read(_BOOT_ID)}".strip()
    return f"{name} on {host}"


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
