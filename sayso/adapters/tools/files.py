"""The tools that read, list, write, edit and send files, confined to the workspace."""

import asyncio
import contextlib
import hashlib
import os
import posixpath
import threading
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import Field

from sayso.adapters import documents, workspace
from sayso.adapters.documents import diffs
from sayso.adapters.tools.confinement import Protected, confine, path_patterns
from sayso.adapters.tools.pagination import document_page
from sayso.adapters.tools.text_file import TextFile
from sayso.adapters.workspace import open_descriptor, open_file
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json, Pin
from sayso.runtime.ports.tool import CallInfo, Result, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

MAX_FILE_BYTES = 10 * 2**20
PAGE_CHARACTERS = 15_000
MAX_LISTED = 500


class PathArguments(Arguments):
    path: str = Field(description="Relative to the workspace")


class ReadArguments(PathArguments):
    offset: int = Field(0, ge=0, description="Characters to skip, to read on in a long file")


class ListArguments(PathArguments):
    path: str = Field(".", description="Relative to the workspace")


class WriteArguments(PathArguments):
    content: str


class EditArguments(PathArguments):
    old: str = Field(min_length=1, description="Text that occurs exactly once")
    new: str


P = TypeVar("P", bound=PathArguments)


def _read_limited(file: BinaryIO, path: Path, limit: int) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise ToolError(f"{path} is over the limit of {limit // 2**20} MiB.")
    return data


def _load(context: ToolContext, path: Path, limit: int) -> bytes:
    with open_file(context.workspace, path, os.O_RDONLY) as file:
        return _read_limited(file, path, limit)


class FileTool(TypedTool[P]):
    """The base class of the file tools. It confines the path before `work` is called."""

    protected = Protected()
    writes = False

    def patterns(self, argument: str, pattern: str) -> list[str]:
        return path_patterns(pattern) if argument == "path" else [pattern]

    def inspect(self, arguments: P, context: ToolContext) -> CallInfo:
        path, given = str(self.resolve_path(arguments, context)), arguments.model_dump()
        caution = (
            None
            if Path(path) == Path(arguments.path)
            else Text("The path leads to {path}", path=path)
        )
        # A guard rule may also name a link, rather than its target.
        written = posixpath.normpath(arguments.path)
        inner = () if written == path else (given | {"path": written},)
        return CallInfo(given | {"path": path}, inner, caution=caution)

    def resolve_path(self, arguments: P, context: ToolContext) -> Path:
        path = confine(arguments.path, context.workspace)
        self.protected.check(context.workspace, path, writing=self.writes)
        return path

    async def call(self, arguments: P, context: ToolContext) -> str | Result:
        path = self.resolve_path(arguments, context)
        try:
            return await self.work(arguments, context, path)
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from error

    @abstractmethod
    async def work(self, arguments: P, context: ToolContext, path: Path) -> str | Result: ...


class ReadFile(FileTool[ReadArguments]):
    timeout = 120  # The call may have to wait for a free parser process.

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        about = "Read a text file, document or e-mail, or look at a picture."
        super().__init__("read_file", about, ReadArguments, read_only=True)
        self._limit = max(limit, MAX_FILE_BYTES)
        # The last file's digest and text, so that reading the next page does not parse it again.
        self._latest = (b"", "")

    async def work(
        self, arguments: ReadArguments, context: ToolContext, path: Path
    ) -> str | Result:
        def load() -> tuple[bytes, bytes, str]:
            data = _load(context, path, self._limit)
            return data, hashlib.sha256(data).digest(), documents.media_type_of(data, path.name)

        data, digest, kind = await asyncio.to_thread(load)
        if kind.startswith("image/"):
            picture = await asyncio.to_thread(context.keep, str(path), data, kind)
            return Result(f"{path} is a picture.{documents.picture_note(kind)}", images=(picture,))
        if self._latest[0] != digest:
            try:  # HTML is returned as source, so that the model can edit it.
                self._latest = digest, await documents.text_of(data, path.name, "text/plain")
            except documents.Unreadable as error:
                absent = isinstance(error, documents.MissingParser)
                raise ToolError(f"{path} cannot be read. {error}", tell=absent) from None
        text = await asyncio.to_thread(context.mask, self._latest[1])
        return await document_page(
            data, str(path), text, arguments.offset, context, PAGE_CHARACTERS
        )


class ListFiles(FileTool[ListArguments]):
    def __init__(self) -> None:
        super().__init__("list_files", "List a folder.", ListArguments, read_only=True)

    async def work(self, arguments: ListArguments, context: ToolContext, path: Path) -> str:
        def list_names() -> list[str]:
            with (
                open_descriptor(context.workspace, path, os.O_DIRECTORY) as folder,
                os.scandir(folder) as entries,
            ):
                return sorted(
                    f"{e.name}/" if e.is_dir(follow_symlinks=False) else e.name for e in entries
                )

        if len(names := await asyncio.to_thread(list_names)) > MAX_LISTED:
            names[MAX_LISTED:] = [f"[and {len(names) - MAX_LISTED} more]"]
        return "\n".join(names) or "The folder is empty."


class SendFile(FileTool[PathArguments]):
    outside = False

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        # This tool is not `read_only`, so that it waits for earlier calls, which may create the
        # file.
        super().__init__("send_file", "Send a file to the person.", PathArguments, repeatable=True)
        self._limit = limit

    def inspect(self, arguments: PathArguments, context: ToolContext) -> CallInfo:
        return replace(super().inspect(arguments, context), harmless=True)

    async def work(self, arguments: PathArguments, context: ToolContext, path: Path) -> Result:
        def store_copy() -> Result:
            if not (data := _load(context, path, self._limit)):
                raise ToolError(f"{path} is empty.")
            kind, data = (
                documents.media_type_of(data, path.name),
                _without_secrets(data, path, context),
            )
            file = context.keep(path.name, data, kind)
            return Result(f"Sent {path.name} ({len(data)} bytes).", files=(file,))

        return await asyncio.to_thread(store_copy)


class WritingTool(FileTool[P]):
    """The base class of the tools that change a file. Their approval card shows a diff."""

    outside = False
    writes = True
    _writing = threading.Lock()  # Several sessions may share one workspace.

    @abstractmethod
    def new_text(self, arguments: P, file: TextFile, context: ToolContext) -> str:
        """Return the file's text after this call."""

    def inspect(self, arguments: P, context: ToolContext) -> CallInfo:
        read = "read_file", {"path": arguments.path}
        return replace(super().inspect(arguments, context), reveals=read)

    async def pins(self, arguments: Json, context: ToolContext) -> tuple[Pin, ...]:
        path = self.resolve_path(self.parse(arguments), context)
        return (await asyncio.to_thread(workspace.pin, context, path, script=False),)

    async def diff(self, arguments: Json, context: ToolContext) -> str:
        def versions(parsed: P) -> tuple[str | None, str, Path, bool]:
            path = self.resolve_path(parsed, context)
            data, file = self._current(context, path)
            new = self.new_text(parsed, file, context)
            old = None if data is None else context.mask(file.text)
            return old, context.mask(new), path, file.encode_text(new) == data

        try:
            old, new, path, same = await asyncio.to_thread(versions, self.parse(arguments))
        except OSError as error:
            raise ToolError(f"{arguments['path']}: {error.strerror}.") from error
        return await diffs.between(old, new, str(path)) or (
            "Nothing."
            if same
            else "An empty file is created."
            if old is None
            else "One secret in it is replaced by another."
        )

    def write_change(self, arguments: P, context: ToolContext, path: Path) -> int:
        """Write the change and return the file's new size. Call this in a thread."""
        with self._writing:
            data, file = self._current(context, path)
            now = str(path), None if data is None else hashlib.sha256(data).hexdigest()
            if context.pins and now not in [(pin.path, pin.digest) for pin in context.pins]:
                raise ToolError(f"{path} changed just after the approval, so it was not written.")
            new = file.encode_text(self.new_text(arguments, file, context))
            workspace.put(context.workspace, path, new)
        return len(new)

    @staticmethod
    def _current(context: ToolContext, path: Path) -> tuple[bytes | None, TextFile]:
        try:
            data = _load(context, path, MAX_FILE_BYTES)
        except FileNotFoundError:
            return None, TextFile(str(path))
        return data, TextFile.of(str(path), data)


class WriteFile(WritingTool[WriteArguments]):
    def __init__(self) -> None:
        super().__init__("write_file", "Create or replace a text file.", WriteArguments)

    def new_text(self, arguments: WriteArguments, file: TextFile, context: ToolContext) -> str:
        return file.rewrite(arguments.content, context.mask)

    async def work(self, arguments: WriteArguments, context: ToolContext, path: Path) -> str:
        size = await asyncio.to_thread(self.write_change, arguments, context, path)
        return f"Wrote {size} bytes to {path}."


class EditFile(WritingTool[EditArguments]):
    def __init__(self) -> None:
        super().__init__("edit_file", "Replace one passage of a text file.", EditArguments)

    def new_text(self, arguments: EditArguments, file: TextFile, context: ToolContext) -> str:
        if not (context.workspace / file.name).exists():
            raise ToolError(f"{file.name}: No such file or directory.")
        return file.edit(arguments.old, arguments.new, context.mask)

    async def work(self, arguments: EditArguments, context: ToolContext, path: Path) -> str:
        await asyncio.to_thread(self.write_change, arguments, context, path)
        return f"Edited {path}."


def tools(max_bytes: int, protected: Protected) -> list[FileTool[Any]]:
    file_tools: list[FileTool[Any]]
    file_tools = [ReadFile(max_bytes), ListFiles(), WriteFile(), EditFile(), SendFile(max_bytes)]
    for tool in file_tools:
        tool.protected = protected
    return file_tools


def _without_secrets(data: bytes, path: Path, context: ToolContext) -> bytes:
    """Mask the secrets in a text file. Any other file with a secret is refused, not corrupted."""
    with contextlib.suppress(ToolError):
        file = TextFile.of(str(path), data)
        data = file.encode_text(context.mask(file.text))
    masked = context.mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if masked != data and (documents.is_document(data) or "\0" in documents.decode(data)):
        raise ToolError(f"{path} holds a secret, which cannot be masked in it. It was not sent.")
    return masked
