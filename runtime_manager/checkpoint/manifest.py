"""The file that says which format a checkpoint has, and which files make it whole."""

from __future__ import annotations

import json
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runtime_manager.errors import CheckpointError

NAME = "manifest.json"
FORMAT_VERSION = 1


class Manifest(BaseModel):
    format_version: int
    number: int
    id: str  # Tells apart checkpoints of one name on disks that the ranks do not share.
    world_size: int
    files: dict[str, int]  # Their sizes.

    def write(self, checkpoint: Path) -> None:
        with (checkpoint / NAME).open("x", encoding="utf-8") as file:
            file.write(self.model_dump_json(indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, checkpoint: Path) -> Manifest:
        path = checkpoint / NAME
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, which is newer than the version "
                    f"{FORMAT_VERSION} that this runtime_manager reads. Upgrade runtime_manager."
                )
            return cls.model_validate(fields)
        except FileNotFoundError:
            raise damaged(
                path, "is missing, so save_checkpoint did not write this, or it"
            ) from None
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise damaged(path, "is cut or is not a manifest, so the checkpoint") from error

    def require_whole(self, checkpoint: Path, sizes: bool = True) -> None:
        present = set(os.listdir(checkpoint))
        for name, size in self.files.items():
            path = checkpoint / name
            if name not in present:
                raise damaged(path, "is missing, so the checkpoint")
            if sizes and (found := path.stat().st_size) != size:
                change = "is cut" if found < size else "has grown"
                raise damaged(path, f"{change}: it has {found} bytes, not {size}. The checkpoint")


def damaged(path: Path, fault: str) -> CheckpointError:
    return CheckpointError(
        f"{path} {fault} is damaged. Restore it from a copy, or move {path.parent.name} away to "
        "fall back on the checkpoint before it."
    )
