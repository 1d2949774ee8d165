"""The tools that read, list, write, edit and send files, confined to the workspace."""

import asyncio
import contextlib
import hashlib
import threading
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from sayso.adapters import documents, workspace
from sayso.adapters.documents import diffs
from sayso.adapters.tools import edit_errors, logs
from sayso.adapters.tools.confinement import Protected, spellings
from sayso.adapters.tools.file_tool import (
    MAX_FILE_BYTES,
    FileTool,
    P,
    PathArguments,
    list_names,
    load,
)
from sayso.adapters.tools.pagination import document_page, line_span
from sayso.adapters.tools.search import SearchFiles
from sayso.adapters.tools.shell import git
from sayso.adapters.tools.text_file import TextFile
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json, Pin
from sayso.runtime.ports.tool import CallInfo, Result, ToolContext, ToolError

PAGE_CHARACTERS = 15_000
MAX_LISTED = 500


class ReadArguments(PathArguments):
    path: str = Field(description="Relative to the workspace")  # A model then assumes it elsewhere.
    offset: int = Field(0, ge=0, description="Characters to skip")
    start_line: int | None = None
    end_line: int | None = None


class ListArguments(PathArguments):
    path: str = "."


class WriteArguments(PathArguments):
    content: str


class EditArguments(PathArguments):
    old: str = Field(min_length=1, description="Must occur exactly once")
    new: str
    replace_all: bool = False


class ReadFile(FileTool[ReadArguments]):
    timeout = 120  # The call may have to wait for a free parser process.

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        about = "Read a text file, document or e-mail, or look at a picture."
        super().__init__("read_file", about, ReadArguments, read_only=True)
        self._limit = max(limit, MAX_FILE_BYTES)
        # The last file's digest and text, so that reading the next page does not parse it again.
        self._latest = (b"", "")

    def briefing(self, context: ToolContext) -> str:
        return (
            "The files that the user mentions are in your workspace. Use read_file before you edit "
            "a file, and search_files to find something."
        )

    def summary(self, arguments: ReadArguments, path: str) -> Text:
        return Text("Read {path}.", path=path)

    async def work(
        self, arguments: ReadArguments, context: ToolContext, path: Path
    ) -> str | Result:
        def load_file() -> tuple[bytes, bytes, str]:
            data = load(context, path, self._limit)
            return data, hashlib.sha256(data).digest(), documents.media_type_of(data, path.name)

        if path.is_absolute():  # A log can be too large to keep in memory between calls.
            log = await asyncio.to_thread(lambda: logs.decode(load(context, path, logs.MAX_BYTES)))
            return await _page(arguments, context, path, b"", log)
        data, digest, kind = await asyncio.to_thread(load_file)
        if kind.startswith("image/"):
            picture = await asyncio.to_thread(context.keep, str(path), data, kind)
            return Result(f"{path} is a picture.{documents.picture_note(kind)}", images=(picture,))
        if self._latest[0] != digest:
            try:  # HTML is returned as source, so that the model can edit it.
                self._latest = digest, await documents.text_of(data, path.name, "text/plain")
            except documents.Unreadable as error:
                absent = isinstance(error, documents.MissingParser)
                raise ToolError(f"{path} cannot be read. {error}", tell=absent) from None
        return await _page(arguments, context, path, data, self._latest[1])


async def _page(
    arguments: ReadArguments, context: ToolContext, path: Path, data: bytes, text: str
) -> str | Result:
    """Return the part of the text that a call asks for. `offset` always counts from its start."""

    def select() -> tuple[str, int]:
        masked = context.mask(text)
        if arguments.start_line is None and arguments.end_line is None:
            return masked, arguments.offset
        lines = documents.without_note(masked)  # The note about an encoding is not a line.
        note = len(masked) - len(lines)
        start, end = line_span(lines, arguments.start_line, arguments.end_line, str(path))
        return masked[: note + end], max(note + start if start else 0, arguments.offset)

    shown, offset = await asyncio.to_thread(select)
    return await document_page(data, str(path), shown, offset, context, PAGE_CHARACTERS)


class ListFiles(FileTool[ListArguments]):
    def __init__(self) -> None:
        super().__init__("list_files", "List a folder.", ListArguments, read_only=True)

    def summary(self, arguments: ListArguments, path: str) -> Text:
        return Text("List the folder {path}.", path=path)

    async def work(self, arguments: ListArguments, context: ToolContext, path: Path) -> str:
        if len(names := await asyncio.to_thread(list_names, context, path)) > MAX_LISTED:
            names[MAX_LISTED:] = [f"[and {len(names) - MAX_LISTED} more]"]
        return "\n".join(names) or "The folder is empty."


class SendFile(FileTool[PathArguments]):
    outside = False

    def __init__(self, limit: int = MAX_FILE_BYTES) -> None:
        # This tool is not `read_only`, so that it waits for earlier calls, which may create the
        # file.
        super().__init__("send_file", "Send a file to the person.", PathArguments, repeatable=True)
        self._limit = limit

    def summary(self, arguments: PathArguments, path: str) -> Text:
        return Text("Send the file {path}.", path=path)

    def is_contained(self, path: Path, context: ToolContext) -> bool:
        return False  # The file leaves the workspace, which cannot be undone.

    def inspect(self, arguments: PathArguments, context: ToolContext) -> CallInfo:
        return replace(super().inspect(arguments, context), harmless=True)

    async def work(self, arguments: PathArguments, context: ToolContext, path: Path) -> Result:
        def store_copy() -> Result:
            if not (data := load(context, path, self._limit)):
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
    workspace_use = "changes"
    _writing = threading.Lock()  # Several sessions may share one workspace.

    @abstractmethod
    def new_text(self, arguments: P, file: TextFile, context: ToolContext) -> str:
        """Return the file's text after this call."""

    def resolve_path(self, arguments: P, context: ToolContext) -> Path:
        path = super().resolve_path(arguments, context)
        if context.area and context.area.kind == "shared":
            git.check_write(context.workspace, path)
        return path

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

    def write_change(self, arguments: P, context: ToolContext, path: Path) -> tuple[TextFile, int]:
        """Write the change, and return the old file and the new size. Call this in a thread."""
        with self._writing:
            data, file = self._current(context, path)
            now = str(path), None if data is None else hashlib.sha256(data).hexdigest()
            if context.pins and now not in [(pin.path, pin.digest) for pin in context.pins]:
                raise ToolError(f"{path} changed just after the approval, so it was not written.")
            new = file.encode_text(self.new_text(arguments, file, context))
            workspace.put(context.workspace, path, new)
        return file, len(new)

    @staticmethod
    def _current(context: ToolContext, path: Path) -> tuple[bytes | None, TextFile]:
        try:
            data = load(context, path, MAX_FILE_BYTES)
        except FileNotFoundError:
            return None, TextFile(str(path))
        return data, TextFile.of(str(path), data)


class WriteFile(WritingTool[WriteArguments]):
    def __init__(self) -> None:
        super().__init__("write_file", "Create or replace a text file.", WriteArguments)

    def summary(self, arguments: WriteArguments, path: str) -> Text:
        return Text("Write {path}.", path=path)

    def new_text(self, arguments: WriteArguments, file: TextFile, context: ToolContext) -> str:
        return file.rewrite(arguments.content, context.mask)

    async def work(self, arguments: WriteArguments, context: ToolContext, path: Path) -> str:
        _, size = await asyncio.to_thread(self.write_change, arguments, context, path)
        return f"Wrote {size} bytes to {path}."


class EditFile(WritingTool[EditArguments]):
    def __init__(self) -> None:
        super().__init__("edit_file", "Replace a passage of a text file.", EditArguments)

    def summary(self, arguments: EditArguments, path: str) -> Text:
        if arguments.replace_all:
            return Text("Edit {path}, replacing every match.", path=path)
        return Text("Edit {path}.", path=path)

    def new_text(self, arguments: EditArguments, file: TextFile, context: ToolContext) -> str:
        if not (context.workspace / file.name).exists():
            raise ToolError(
                f"{file.name}: No such file or directory. Use list_files or search_files to find "
                "the right path, or write_file to create the file."
            )
        old, count = self._find(arguments, file, context)
        if count == 1 or (count and arguments.replace_all):
            return file.edit(old, arguments.new, context.mask)
        may_read = context.allows("read_file", {"path": arguments.path})
        shown = context.mask(file.text.replace("\r\n", "\n")) if may_read else ""
        if count:
            raise edit_errors.not_unique(file.name, old, shown, count)
        raise edit_errors.not_found(file.name, old, shown)

    async def work(self, arguments: EditArguments, context: ToolContext, path: Path) -> str:
        before, _ = await asyncio.to_thread(self.write_change, arguments, context, path)
        if not arguments.replace_all:
            return f"Edited {path}."
        _, count = await asyncio.to_thread(self._find, arguments, before, context)
        return f"Edited {path} in {count} {'place' if count == 1 else 'places'}."

    @staticmethod
    def _find(arguments: EditArguments, file: TextFile, context: ToolContext) -> tuple[str, int]:
        """Return the old text as the file spells it, and how often it occurs."""
        for old in spellings(arguments.old):
            if count := file.count(old, arguments.new, context.mask):
                return old, count
        return arguments.old, 0


def tools(max_bytes: int, protected: Protected, *, rules_vary: bool = True) -> list[FileTool[Any]]:
    search = SearchFiles(max_bytes, rules_vary=rules_vary)
    file_tools: list[FileTool[Any]] = [ReadFile(max_bytes), ListFiles(), search]
    file_tools += [WriteFile(), EditFile(), SendFile(max_bytes)]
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
