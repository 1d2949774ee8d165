"""A folder of file contents, each named by its SHA-256."""

import contextlib
import hashlib
import io
import os
from collections.abc import Collection, Container
from pathlib import Path
from typing import BinaryIO

from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.values import new_id

PIECE_BYTES = 2**20
MANY_FILES = 200  # From this number on, one `sync` is quicker than an `fsync` for each file.


class Objects:
    """New contents can be read at once, but they last only after `flush`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._drafts: dict[str, Path] = {}
        self.added_bytes = 0

    def path(self, digest: str) -> Path:
        path = self._drafts.get(digest) or self.folder / digest
        if not path.exists():
            raise Conflict("An earlier version of a file is no longer stored.")
        return path

    def read(self, digest: str) -> bytes:
        return self.path(digest).read_bytes()

    def add_bytes(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        return digest if self._has(digest) else self._write(b"", io.BytesIO(data), len(data))

    def add_file(self, file: BinaryIO) -> str:
        """Store a file up to its present size, since a command may keep appending to it."""
        size = os.fstat(file.fileno()).st_size
        start = file.read(min(size, PIECE_BYTES))
        if size <= PIECE_BYTES and self._has(digest := hashlib.sha256(start).hexdigest()):
            return digest
        return self._write(start, file, size - len(start))

    def flush(self) -> None:
        """Give the new contents their names, but only once they are on the disk."""
        if not self._drafts:
            return
        sync(self._drafts.values())
        for digest, draft in self._drafts.items():
            draft.replace(self.folder / digest)
        sync([self.folder])
        self._drafts = {}

    def discard_drafts(self) -> None:
        for draft in self._drafts.values():
            draft.unlink(missing_ok=True)
        self._drafts = {}

    def sweep(self, used: Container[str]) -> None:
        """Delete every content that is not in `used`."""
        with contextlib.suppress(FileNotFoundError):
            for path in self.folder.iterdir():
                if path.name not in used:
                    path.unlink()

    def _has(self, digest: str) -> bool:
        return digest in self._drafts or os.access(f"{self.folder}/{digest}", os.F_OK)

    def _write(self, start: bytes, rest: BinaryIO, remaining: int) -> str:
        if not self._drafts:
            self.folder.mkdir(mode=0o700, exist_ok=True)
        draft, hasher = self.folder / f".{new_id()}", hashlib.sha256(start)
        try:
            with draft.open("wb") as out:
                self.added_bytes += out.write(start)
                while piece := rest.read(min(remaining, PIECE_BYTES)):
                    hasher.update(piece)
                    self.added_bytes += out.write(piece)
                    remaining -= len(piece)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        if self._has(digest := hasher.hexdigest()):
            draft.unlink()
        else:
            self._drafts[digest] = draft
        return digest


def sync(paths: Collection[Path]) -> None:
    """Wait until these files or folders of Sayso's own are on the disk."""
    if len(paths) >= MANY_FILES:
        os.sync()
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file of Sayso's own, atomically and durably."""
    draft = path.with_suffix(".new")
    draft.write_bytes(data)
    sync([draft])
    draft.replace(path)
    sync([path.parent])
