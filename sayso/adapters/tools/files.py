"""`read_file`, `list_files`, `write_file` and `edit_file`, confined to the workspace."""

import asyncio
import contextlib
import os
import stat
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import Field

from sayso.runtime.ports.tool import Reading, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

SANDBOX_WORKSPACE = Path("/workspace")  # What a sandboxed command calls the workspace.
MAX_FILE_BYTES = 10 * 2**20
PAGE_CHARACTERS = 15_000
MAX_LISTED = 500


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


@contextlib.contextmanager
def _descriptor(workspace: Path, path: Path, flags: int) -> Iterator[int]:
    """Open a confined path one step at a time, following no link.

    A command running meanwhile may have swapped a folder for a link since the path was resolved.
    """
    workspace.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as opened:
        folder = os.open(workspace, os.O_DIRECTORY)
        opened.callback(os.close, folder)
        for name in path.parts[:-1]:
            if flags & os.O_CREAT:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, folder)
        # Without O_NONBLOCK a named pipe would hang the opening thread for ever.
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(path.name or ".", flags, 0o666, dir_fd=folder)
        opened.callback(os.close, descriptor)
        yield descriptor


@contextlib.contextmanager
def _file(workspace: Path, path: Path, flags: int) -> Iterator[BinaryIO]:
    with _descriptor(workspace, path, flags) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ToolError(f"{path} is not a regular file.")
        with open(descriptor, "rb" if flags == os.O_RDONLY else "r+b", closefd=False) as file:
            yield file


def _text(file: BinaryIO, path: Path, errors: str) -> str:
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB. Use the shell for it.")
    if b"\0" in data:
        raise ToolError(f"{path} is not UTF-8 text.")
    return data.decode(errors=errors)


def _replace(file: BinaryIO, data: bytes) -> None:
    file.seek(0)
    file.write(data)
    file.truncate()
    file.flush()
    os.fsync(file.fileno())  # The journal is about to say that this is done.


class FileTool(TypedTool[P]):
    def inspect(self, arguments: P, context: ToolContext) -> Reading:
        path = str(confine(arguments.path, context.workspace))
        caution = None if Path(path) == Path(arguments.path) else f"The path leads to {path}"
        return Reading(arguments.model_dump() | {"path": path}, caution=caution)

    async def call(self, arguments: P, context: ToolContext) -> str:
        path = confine(arguments.path, context.workspace)
        try:
            return await asyncio.to_thread(self.work, arguments, context, path)
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from error

    @abstractmethod
    def work(self, arguments: P, context: ToolContext, path: Path) -> str: ...


class ReadFile(FileTool[Page]):
    def __init__(self) -> None:
        super().__init__("read_file", "Read a text file.", Page, read_only=True)

    def work(self, arguments: Page, context: ToolContext, path: Path) -> str:
        with _file(context.workspace, path, os.O_RDONLY) as file:
            text = context.mask(_text(file, path, errors="replace").removeprefix("\ufeff"))
        end = arguments.offset + PAGE_CHARACTERS
        page = text[arguments.offset : end]
        if end < len(text):
            return f"{page}\n[{len(text) - end} more characters; read on with offset={end}]"
        return page or f"Nothing to read: {path} has {len(text)} characters."


class ListFiles(FileTool[Folder]):
    def __init__(self) -> None:
        super().__init__("list_files", "List a folder.", Folder, read_only=True)

    def work(self, arguments: Folder, context: ToolContext, path: Path) -> str:
        with (
            _descriptor(context.workspace, path, os.O_DIRECTORY) as folder,
            os.scandir(folder) as entries,
        ):
            names = sorted(e.name + "/" * e.is_dir(follow_symlinks=False) for e in entries)
        if len(names) > MAX_LISTED:
            names[MAX_LISTED:] = [f"[and {len(names) - MAX_LISTED} more]"]
        return "\n".join(names) or "The folder is empty."


class WriteFile(FileTool[Content]):
    def __init__(self) -> None:
        super().__init__("write_file", "Create or replace a text file.", Content)

    def work(self, arguments: Content, context: ToolContext, path: Path) -> str:
        data = arguments.content.encode()
        with _file(context.workspace, path, os.O_RDWR | os.O_CREAT) as file:
            _replace(file, data)
        return f"Wrote {len(data)} bytes to {path}."


class EditFile(FileTool[Edit]):
    def __init__(self) -> None:
        super().__init__("edit_file", "Replace one passage of a text file.", Edit)

    def work(self, arguments: Edit, context: ToolContext, path: Path) -> str:
        with _file(context.workspace, path, os.O_RDWR) as file:
            # Bytes that are not UTF-8 pass through unchanged.
            text = _text(file, path, errors="surrogateescape")
            old, new = arguments.old, arguments.new
            if "\r\n" in text and "\r" not in old + new:  # Models write plain line feeds.
                old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
            if (count := text.count(old)) != 1:
                raise ToolError(f"The old text occurs {count} times in {path}, not exactly once.")
            _replace(file, text.replace(old, new).encode(errors="surrogateescape"))
        return f"Edited {path}."
