"""The file that is written last, and says which files make a checkpoint whole."""

from __future__ import annotations

import json

import xxhash
from pydantic import BaseModel

from runtime_manager.checkpoint.storage import Location
from runtime_manager.errors import CheckpointError

NAME = "manifest.json"
FORMAT_VERSION = 2

checksum = xxhash.xxh3_64


class Manifest(BaseModel):
    """The fields with defaults are those that format 1 lacks."""

    format_version: int
    number: int
    id: str  # Tells apart checkpoints of one name, as on disks that the ranks do not share.
    world_size: int
    files: dict[str, int]  # Their sizes.
    index_checksum: str | None = None  # The index has those of the items.
    is_sound: bool = True  # Whether its parameters are finite, and were equal on all ranks.
    parent: int | None = None  # The checkpoint that its job had last saved or loaded there.

    def write(self, checkpoint: Location) -> None:
        fields = self.model_dump()
        text = json.dumps({**fields, "checksum": _checksum_of(fields)}, indent=2)
        (checkpoint / NAME).create(f"{text}\n".encode())

    @classmethod
    def read(cls, checkpoint: Location) -> Manifest:
        file = checkpoint / NAME
        try:
            fields = json.loads(file.read())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{file} has format version {version}, which is newer than the version "
                    f"{FORMAT_VERSION} that this runtime_manager reads. Upgrade runtime_manager."
                )
            stored, manifest = fields.pop("checksum", None), cls.model_validate(fields)
        except (FileNotFoundError, NotADirectoryError):
            fault = "is missing, so save_checkpoint did not write this, or it"
            raise damaged(file, fault, UnfinishedError) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            # On a disk a file may be a part of what was to be written. In a bucket it never is.
            may_be_part = isinstance(error, json.JSONDecodeError) and not file.store.is_bucket
            kind = UnfinishedError if may_be_part else CheckpointError
            raise damaged(file, "is cut or is not a manifest, so the checkpoint", kind) from error
        if (version != 1 or manifest.index_checksum) and stored != _checksum_of(fields):
            raise damaged(file, "does not match its checksum, so the checkpoint")
        return manifest

    def require_whole(self, checkpoint: Location) -> None:
        present = checkpoint.details()
        for name, size in self.files.items():
            file = checkpoint / name
            if name not in present:
                raise damaged(file, "is missing, so the checkpoint")
            if (found := present[name]["size"]) != size:
                change = "is cut" if found < size else "has grown"
                raise damaged(file, f"{change}: it has {found} bytes, not {size}. The checkpoint")


class UnfinishedError(CheckpointError):
    """The manifest is missing or cut, as after a kill. With no marker, that is damage."""


def _checksum_of(fields: dict[str, object]) -> str:
    """Of the values and not of the text, which an editor or git may encode in another way."""
    return checksum(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def damaged(
    file: Location, fault: str, kind: type[CheckpointError] = CheckpointError
) -> CheckpointError:
    return kind(
        f"{file} {fault} is damaged. Restore it from a copy, or move {file.parent.name} away to "
        "fall back on the checkpoint before it."
    )
