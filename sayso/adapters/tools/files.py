"""The tools that read, list, write, edit and send files, confined to the workspace."""

import asyncio
import hashlib
import os
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import Field

from sayso.adapters import documents
from sayso.adapters.documents import differences
from sayso.adapters.tools.paging import page
from sayso.adapters.workspace import descriptor, opened, overwrite
from sayso.runtime.ports.tool import Reading, Result, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool
from sayso.runtime.values import Json

SANDBOX_WORKSPACE = Path("/workspace")  # What a sandboxed command calls the workspace.
MAX_FILE_BYTES = 10 * 2**20
PAGE_CHARACTERS = 15_000
MAX_LISTED = 500
MAX_DIFF_CHARACTERS = 3000


class Place(Arguments):
    path: str = Field(description="Relative to the workspace")


class Page(Place):
    offset: int = Field(0, ge=0, description="Characters to skip, to read on in a long file")


class Folder(Place):
    path: str = Field(".", description="Relative to the workspace")


class Content(Place):
    content: str


class Edit(Place):
    old: str = Field(min_length=1, description="Text that occurs exactly once")
    new: str


P = TypeVar("P", bound=Place)


def confine(path: str, workspace: Path) -> Path:
    """Where `path` really leads, through `..` and links, relative to the workspace."""
    root, given = workspace.resolve(), Path(path)
    if given.is_relative_to(SANDBOX_WORKSPACE) and not given.is_relative_to(root):
        given = given.relative_to(SANDBOX_WORKSPACE)
    try:
        real = (root / given).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise ToolError(f"{path!r} is not a usable path.") from error
    if not real.is_relative_to(root):
        raise ToolError(f"{path} is outside the workspace.")
    return real.relative_to(root)


def _bytes(file: BinaryIO, path: Path, limit: int) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise ToolError(f"{path} is over the limit of {limit // 2**20} MiB.")
    return data


def _load(context: ToolContext, path: Path, limit: int) -> bytes:
    with opened(context.workspace, path, os.O_RDONLY) as file:
        return _bytes(file, path, limit)


class FileTool(TypedTool[P]):
    def inspect(self, arguments: P, context: ToolContext) -> Reading:
        path = str(confine(arguments.path, context.workspace))
        caution = None if Path(path) == Path(arguments.path) else f"The path leads to {path}"
        return Reading(arguments.model_dump() | {"path": path}, caution=caution)

    async def call(self, arguments: P, context: ToolContext) -> str | Result:
        path = confine(arguments.path, context.workspace)
        try:
            return await self.work(arguments, context, path)
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from error

    @abstractmethod
    async def work(self, arguments: P, context: ToolContext, path: Path) -> str | Result: ...


class ReadFile(FileTool[Page]):
    timeout = 120  # A parser may have to wait for its turn.

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        about = "Read a text, PDF or Office file, or look at a picture."
        super().__init__("read_file", about, Page, read_only=True)
        self._limit = max(limit, MAX_FILE_BYTES)
        self._latest = (b"", "")  # A digest and its text, so that reading on parses nothing.

    async def work(self, arguments: Page, context: ToolContext, path: Path) -> str | Result:
        def look() -> tuple[bytes, bytes, str]:
            data = _load(context, path, self._limit)
            return data, hashlib.sha256(data).digest(), documents.kind_of(data, path.name)

        data, digest, kind = await asyncio.to_thread(look)
        if kind.startswith("image/"):
            picture = await asyncio.to_thread(context.keep, str(path), data, kind)
            return Result(f"{path} is a picture.", images=(picture,))
        if self._latest[0] != digest:
            try:  # HTML is given as it is written, so that it can be edited.
                self._latest = digest, await documents.text_of(data, path.name, "text/plain")
            except documents.Unreadable as error:
                absent = isinstance(error, documents.Absent)
                raise ToolError(f"{path} cannot be read. {error}", tell=absent) from None
        text = await asyncio.to_thread(context.mask, self._latest[1])
        return page(text, arguments.offset, PAGE_CHARACTERS, str(path))


class ListFiles(FileTool[Folder]):
    def __init__(self) -> None:
        super().__init__("list_files", "List a folder.", Folder, read_only=True)

    async def work(self, arguments: Folder, context: ToolContext, path: Path) -> str:
        def listed() -> list[str]:
            with (
                descriptor(context.workspace, path, os.O_DIRECTORY) as folder,
                os.scandir(folder) as entries,
            ):
                return sorted(e.name + "/" * e.is_dir(follow_symlinks=False) for e in entries)

        if len(names := await asyncio.to_thread(listed)) > MAX_LISTED:
            names[MAX_LISTED:] = [f"[and {len(names) - MAX_LISTED} more]"]
        return "\n".join(names) or "The folder is empty."


class SendFile(FileTool[Place]):
    outside = False

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        # Not `read_only`, so that it waits for the calls before it, which may make the file.
        super().__init__("send_file", "Send a file to the person.", Place, repeatable=True)
        self._limit = limit

    def inspect(self, arguments: Place, context: ToolContext) -> Reading:
        return replace(super().inspect(arguments, context), harmless=True)

    async def work(self, arguments: Place, context: ToolContext, path: Path) -> Result:
        def kept() -> Result:
            if not (data := _load(context, path, self._limit)):
                raise ToolError(f"{path} is empty.")
            kind = documents.kind_of(data, path.name)
            if kind.startswith(("text/", "application/json")):  # All other bytes stay as they are.
                masked = context.mask(data.decode(errors="surrogateescape"))
                data = masked.encode(errors="surrogateescape")
            file = context.keep(path.name, data, kind)
            return Result(f"Sent {path.name} ({len(data)} bytes).", files=(file,))

        return await asyncio.to_thread(kept)


class Changing(FileTool[P]):
    """A tool whose card shows what it would change."""

    outside = False

    @abstractmethod
    def changed(self, arguments: P, before: bytes, path: Path) -> bytes: ...

    async def diff(self, arguments: Json, context: ToolContext) -> str:
        try:
            name, old, new = await asyncio.to_thread(self._versions, self.parse(arguments), context)
            text = await differences.between(old, new, name)
        except (ToolError, OSError, documents.Unreadable) as error:
            return f"No comparison: {error.strerror if isinstance(error, OSError) else error}"
        # All of a new file is on the card already.
        limit = MAX_DIFF_CHARACTERS // 10 if old is None else MAX_DIFF_CHARACTERS
        if len(text) > limit:
            return f"{text[:limit]}\n[{len(text) - limit} more characters of differences]"
        return text or ("Nothing." if old == new else "No words, at most the ends of lines.")

    def _versions(self, arguments: P, context: ToolContext) -> tuple[str, str | None, str]:
        path = confine(arguments.path, context.workspace)
        exists = (context.workspace / path).exists()
        if b"\0" in (before := _load(context, path, MAX_FILE_BYTES) if exists else b""):
            raise ToolError(f"{path} is not UTF-8 text.")
        old, new = (
            context.mask(documents.decoded(data))
            for data in (before, self.changed(arguments, before, path))
        )
        return str(path), old if exists else None, new


class WriteFile(Changing[Content]):
    def __init__(self) -> None:
        super().__init__("write_file", "Create or replace a text file.", Content)

    def changed(self, arguments: Content, before: bytes, path: Path) -> bytes:
        return arguments.content.encode()

    async def work(self, arguments: Content, context: ToolContext, path: Path) -> str:
        def write(data: bytes) -> str:
            with opened(context.workspace, path, os.O_RDWR | os.O_CREAT) as file:
                overwrite(file, data)
            return f"Wrote {len(data)} bytes to {path}."

        return await asyncio.to_thread(write, arguments.content.encode())


class EditFile(Changing[Edit]):
    def __init__(self) -> None:
        super().__init__("edit_file", "Replace one passage of a text file.", Edit)

    def changed(self, arguments: Edit, before: bytes, path: Path) -> bytes:
        if b"\0" in before:
            raise ToolError(f"{path} is not UTF-8 text.")
        old, new = arguments.old.encode(), arguments.new.encode()
        if b"\r\n" in before and b"\r" not in old + new:  # Models write plain line feeds.
            old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
        if (count := before.count(old)) != 1:
            raise ToolError(f"The old text occurs {count} times in {path}, not exactly once.")
        return before.replace(old, new)

    async def work(self, arguments: Edit, context: ToolContext, path: Path) -> str:
        def edit() -> str:
            with opened(context.workspace, path, os.O_RDWR) as file:
                overwrite(file, self.changed(arguments, _bytes(file, path, MAX_FILE_BYTES), path))
            return f"Edited {path}."

        return await asyncio.to_thread(edit)
