"""Files and directories, on a disk or in a bucket, through fsspec.

There is no way to rename or to overwrite, since buckets and their mounts may have none.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec

from runtime_manager.errors import CheckpointError
from runtime_manager.process.background import BackgroundCall

_T = TypeVar("_T")

_URL = re.compile(r"([a-z][a-z0-9+]+):/(/?)(.*)", re.DOTALL)  # A `Path` keeps one slash of two.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Their directories are only parts of names, and fsspec's `makedirs` would make the bucket.
_BUCKETS = {*_EXTRAS, "abfs", "az", "oss"}
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM
_PIECE = 8 << 20
_SLOWEST = 1e6  # Bytes a second.


class Store:
    """A file system, for the length of one save or load.

    Args:
        protocol: fsspec's name for it.
        patience: Seconds that a request to a remote one may take. Its client's own retries could
            outlast the job's timeout, and the job would then fail without knowing why.
    """

    def __init__(self, protocol: str, patience: float) -> None:
        try:
            self.fs = fsspec.filesystem(protocol)
        except ImportError as error:
            extra = _EXTRAS.get(protocol)
            fix = f'Install runtime_manager with its extra "{extra}": `.[{extra}]`.' * bool(extra)
            message = f"{protocol}:// needs a package that is missing ({error}). {fix}"
            raise CheckpointError(message.strip()) from error
        self.is_local = protocol in ("file", "local")
        self.is_bucket = protocol in _BUCKETS
        self._patience = patience
        self._has_stalled = False

    def request(self, function: Callable[..., _T], *args: Any, nbytes: int = 0) -> _T:
        if self.is_local:
            return function(*args)
        self.fs.invalidate_cache()  # Other ranks and jobs write too.
        if not self._has_stalled:
            call = BackgroundCall(functools.partial(function, *args))
            if call.ends_within(self._patience + nbytes / _SLOWEST):
                return call.result()
            self._has_stalled = True
        raise TimeoutError(
            f"the store has not answered for {self._patience:.3g} s, which is half of `timeout`. "
            "Check the store and the network"
        )


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or a directory, which need not exist.

    Attributes:
        path: Its absolute path, as the file system takes it.
        shown: How the user writes it: a `Path`, or a URL.
    """

    store: Store
    path: str
    shown: Path | str

    def __str__(self) -> str:
        return str(self.shown)

    def __truediv__(self, name: str) -> Location:
        shown = self.shown / name if isinstance(self.shown, Path) else f"{self.shown}/{name}"
        return Location(self.store, posixpath.join(self.path, name), shown)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        shown = self.shown.parent if isinstance(self.shown, Path) else self.shown.rpartition("/")[0]
        return Location(self.store, posixpath.dirname(self.path), shown)

    @property
    def full_name(self) -> str:
        return self.path if self.store.is_local else str(self.store.fs.unstrip_protocol(self.path))

    def resolved(self) -> Location:
        """Where its links lead."""
        path = Path(self.path).resolve() if self.store.is_local else None
        return self if path is None else Location(self.store, path.as_posix(), path)

    def is_link(self) -> bool:
        return self.store.is_local and os.path.islink(self.path)

    def is_file(self) -> bool:
        return bool(self.store.request(self.store.fs.isfile, self.path))

    # Directories

    def names(self) -> list[str]:
        """What is in it; nothing if it is missing."""
        return list(self._list(detail=False))

    def details(self) -> dict[str, dict[str, Any]]:
        """By name, the "type" and the "size" of what is in it."""
        return self._list(detail=True)

    def _list(self, detail: bool) -> dict[str, Any]:
        fs = self.store.fs
        try:
            found = self.store.request(functools.partial(fs.ls, self.path, detail=detail))
        except FileNotFoundError:
            return {}
        paths = (((each["name"] if detail else each).rstrip("/"), each) for each in found)
        return {posixpath.basename(path): each for path, each in paths if path != self.path}

    def require_reachable(self) -> None:
        """Raise if what it is in has gone, since it would then only seem to be empty."""
        if self.store.is_bucket:
            if not self.store.request(self.store.fs.exists, bucket := self.path.partition("/")[0]):
                raise CheckpointError(
                    f"cannot reach {self}: there is no bucket {bucket!r}, or you may not read it. "
                    "Check its name, your keys and the endpoint."
                )
        elif self.store.is_local:
            for path in (Path(self.path), *Path(self.path).parents):
                if os.path.islink(path) and not os.path.exists(path):
                    raise CheckpointError(
                        f"{path} is a broken link to {os.readlink(path)}. Mount or restore that, "
                        "or remove the link."
                    )

    def refresh(self) -> None:
        """Make NFS look again for a path that it remembers as missing, by opening those above."""
        for parent in reversed(Path(self.path).parents) if self.store.is_local else ():
            with contextlib.suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))

    def make(self) -> None:
        if not self.store.is_bucket:
            self.store.request(functools.partial(self.store.fs.makedirs, self.path, exist_ok=True))

    def remove(self, names: list[str]) -> None:
        """Delete these files in it, unless another job just has."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self.store.request(self.store.fs.rm_file, (self / name).path)

    def remove_if_empty(self) -> bool:
        if (is_empty := not self.names()) and not self.store.is_bucket:
            with contextlib.suppress(FileNotFoundError):
                self.store.request(self.store.fs.rmdir, self.path)
        return is_empty

    def sync(self) -> None:
        """Make its entries outlast a power cut, on the file systems that can do that."""
        if self.store.is_local:
            sync(self.path)

    # Files

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        read = functools.partial(self.store.fs.cat_file, self.path, start=start, end=end)
        data: bytes = self.store.request(read, nbytes=(end or 0) - (start or 0))
        return data

    def create(self, data: bytes, durable: bool = True) -> None:
        with self.creating(durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def creating(self, durable: bool = True) -> Iterator[IO[bytes]]:
        """Write a new file, or raise `FileExistsError`. After an error, none of it is left."""
        store = self.store
        file = store.request(store.fs.open, self.path, "xb")
        upload = _Upload(store, file)
        try:
            yield (stream := file if store.is_local else io.BufferedWriter(upload, 1 << 20))
            stream.flush()
            if store.is_local and durable:
                with _if_it_can_sync():
                    os.fsync(file.fileno())
            try:
                store.request(file.close)
            except FileExistsError:  # A client whose answer was lost finds its own file.
                if store.is_local or not upload.has_arrived(self):
                    raise
        except BaseException:
            with contextlib.suppress(Exception):  # The first error says more.
                self._give_up(file)
            raise
        finally:
            upload.close()

    def _give_up(self, file: Any) -> None:
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            try:
                self.store.request(file.discard)
            finally:
                file.closed = True  # Or its destructor would finish the upload.
        else:
            with contextlib.closing(file):
                self.parent.remove([self.name])


class _Upload(io.RawIOBase):
    """A remote file, each write to which is one request of a bounded size."""

    def __init__(self, store: Store, file: io.IOBase) -> None:
        self._store, self._file = store, file
        self._length, self._end = 0, b""

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._store.request(self._file.write, piece := bytes(memoryview(data)[:_PIECE]))
        self._length, self._end = self._length + len(piece), piece[-256:]
        return len(piece)

    def has_arrived(self, file: Location) -> bool:
        """Two jobs can contend only for a marker, which is short enough to be compared whole."""
        size = file.parent.details().get(file.name, {}).get("size")
        return size == self._length > 0 and file.read(size - len(self._end), size) == self._end


def sync(path: str | Path) -> None:
    """Make a local file, or a directory's entries, outlast a power cut where that can be done."""
    with _if_it_can_sync(), contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


@contextlib.contextmanager
def _if_it_can_sync() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def locate(path: str | os.PathLike[str], patience: float) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {path!r}.")
    if not (text := os.fspath(path)).strip():
        raise ValueError(f"path must name a directory, and is {path!r}.")
    known = fsspec.available_protocols()
    if (url := _URL.fullmatch(text.strip())) and url[1] in known:
        store = Store(url[1], patience)
        root = "/" if store.is_local and not url[2] else ""
        shown = f"{url[1]}://{root}{re.sub('/+', '/', url[3]).rstrip('/')}"
        return Location(store, fsspec.core.strip_protocol(shown), shown)
    if "://" in text:
        raise ValueError(f"path must be a directory, or a URL that fsspec knows, not {path!r}.")
    local = Path(text).expanduser()
    for folder in local.parents:
        if folder.name.endswith(":") and folder.name[:-1] in _BUCKETS and not folder.exists():
            raise ValueError(
                f"{text!r} looks like a URL that has been joined to a directory, as by "
                "Path.resolve(). Pass the URL itself."
            )
    return Location(Store("file", patience), local.absolute().as_posix(), local)
