"""The base class of the file tools, which confines their paths and explains their errors."""

import asyncio
import difflib
import errno
import os
import posixpath
import unicodedata
from abc import abstractmethod
from pathlib import Path
from typing import Literal, TypeVar

from sayso.adapters.tools import logs
from sayso.adapters.tools.confinement import Protected, confine, locate, path_patterns
from sayso.adapters.workspace import open_descriptor, open_file
from sayso.runtime.core.i18n import Text
from sayso.runtime.ports.tool import CallInfo, Result, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

MAX_FILE_BYTES = 10 * 2**20
MAX_COMPARED_NAMES = 2000


class PathArguments(Arguments):
    path: str


P = TypeVar("P", bound=PathArguments)


class FileTool(TypedTool[P]):
    """A tool with a `path` argument.

    `work` gets the path relative to the workspace or, for a log, `/logs/NAME.log`.
    """

    protected = Protected()
    workspace_use: Literal["none", "reads", "changes"] = "reads"

    def patterns(self, argument: str, pattern: str) -> list[str]:
        if argument != "path":
            return [pattern]
        return path_patterns(pattern, with_logs=self.workspace_use == "reads")

    def inspect(self, arguments: P, context: ToolContext) -> CallInfo:
        resolved = self.resolve_path(arguments, context)
        path, given = str(resolved), arguments.model_dump()
        written = path if resolved.is_absolute() else posixpath.normpath(arguments.path)
        looks_alike = unicodedata.normalize("NFC", written) == unicodedata.normalize("NFC", path)
        is_plain = looks_alike and ".." not in arguments.path.split("/")
        return CallInfo(
            given | {"path": path},
            # A guard rule may also name a link, rather than its target.
            inner=() if written == path else (given | {"path": written},),
            caution=None if is_plain else Text("The path leads to {path}", path=path),
            contained=self.is_contained(resolved, context),
            summary=self.summary(arguments, path),
        )

    def is_contained(self, path: Path, context: ToolContext) -> bool:
        return True

    @abstractmethod
    def summary(self, arguments: P, path: str) -> Text:
        """Say what the call would do, in words."""

    def resolve_path(self, arguments: P, context: ToolContext) -> Path:
        writing = self.workspace_use == "changes"
        if log := logs.log_path(arguments.path, context):
            if writing:
                raise ToolError(f"{logs.FOLDER} is read-only. Use a path in the workspace.")
            return log
        path = confine(arguments.path, context.workspace)
        self.protected.check(context.workspace, path, writing=writing)
        return path

    async def call(self, arguments: P, context: ToolContext) -> str | Result:
        path = self.resolve_path(arguments, context)
        try:
            return await self.work(arguments, context, path)
        except OSError as error:
            advice = await asyncio.to_thread(_advice, error, path, context)
            raise ToolError(f"{path}: {error.strerror}. {advice}".rstrip()) from error

    @abstractmethod
    async def work(self, arguments: P, context: ToolContext, path: Path) -> str | Result: ...


def load(context: ToolContext, path: Path, limit: int) -> bytes:
    """Read a whole file. Call this in a thread."""
    root, relative = locate(path, context)
    if (root / relative).is_dir() or not relative.parts:
        raise ToolError(f"{path} is a folder, not a regular file. list_files shows what is in it.")
    with open_file(root, relative, os.O_RDONLY) as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit or len(data := file.read(limit + 1)) > limit:
            raise ToolError(f"{path} is over the limit of {limit // 2**20} MiB.")
    return data


def list_names(context: ToolContext, path: Path) -> list[str]:
    """List a folder, with a slash after each subfolder's name. Call this in a thread."""
    with (
        open_descriptor(*locate(path, context), os.O_DIRECTORY) as folder,
        os.scandir(folder) as entries,
    ):
        return sorted(f"{e.name}/" if e.is_dir(follow_symlinks=False) else e.name for e in entries)


def _advice(error: OSError, path: Path, context: ToolContext) -> str:
    """Tell the model what to try next."""
    if error.errno == errno.ENOTDIR:
        return "A file is named where a folder is needed. read_file reads a file."
    if error.errno != errno.ENOENT:
        return ""
    if similar := _similar_path(path, context):
        return f"Did you mean {similar}?"
    return "Use list_files or search_files to find the right path."


def _similar_path(path: Path, context: ToolContext) -> Path | None:
    """Find the path that a model probably meant, in the folders that it may list.

    Small models misspell names, and put the workspace's name or another folder in front.
    """

    def names_in(folder: Path) -> list[str]:
        try:
            may_list = context.allows("list_files", {"path": str(folder)})
            return [name.rstrip("/") for name in list_names(context, folder)] if may_list else []
        except OSError:
            return []

    for start in range(1, min(len(path.parts), 8)):
        if (shorter := Path(*path.parts[start:])).name in names_in(shorter.parent):
            return shorter
    names = {name.casefold(): name for name in names_in(path.parent)[:MAX_COMPARED_NAMES]}
    close = difflib.get_close_matches(path.name.casefold(), names, n=1, cutoff=0.75)
    return path.with_name(names[close[0]]) if close else None
