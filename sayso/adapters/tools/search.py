"""The `search_files` tool, which finds the lines that match a regular expression.

A child process lists the files. A thread then reads those that the rules for `read_file` allow, and
masks their secrets. Another child process matches the masked text, one batch at a time. So a search
can reveal nothing that `read_file` would not show.
"""

import asyncio
import contextlib
import json
import os
import posixpath
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

from pydantic import Field

from sayso.adapters import child_process, documents
from sayso.adapters.tools import logs
from sayso.adapters.tools.confinement import locate
from sayso.adapters.tools.file_tool import MAX_FILE_BYTES, FileTool, PathArguments
from sayso.adapters.tools.pagination import PAGE_CHARACTERS
from sayso.runtime.core import folders
from sayso.runtime.core.i18n import Text
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError

SEARCH_SECONDS = 40  # After this long, the search returns what it has found.
BATCH_BYTES = 16 * 2**20
MAX_LINES, MAX_LINES_PER_FILE = 200, 30
_BOUNDS = child_process.Bounds(seconds=30, megabytes=2048, at_once=3)
_SKIPPED = {
    "forbidden": "that you may not read without approval",
    "ignored": "ignored by .gitignore (give one as the path to search it)",
    "binary": "binary or a document",
    "large": "too large",
    "unreadable": "unreadable",
}


class SearchArguments(PathArguments):
    pattern: str = Field(min_length=1, max_length=2000)
    path: str = "."
    glob: str | None = Field(None, description="Such as *.py")


class SearchFiles(FileTool[SearchArguments]):
    timeout = 120  # The call may have to wait for other searches.

    def __init__(self, limit: int = MAX_FILE_BYTES, *, rules_vary: bool = True) -> None:
        """`rules_vary` is False if the rules for `read_file` are the same for every path."""
        about = "Find lines in files by regular expression."
        super().__init__("search_files", about, SearchArguments, read_only=True)
        self._limit, self._rules_vary = max(limit, MAX_FILE_BYTES), rules_vary
        self._slots = asyncio.Semaphore(_BOUNDS.at_once)  # Each search also occupies a thread.

    def summary(self, arguments: SearchArguments, path: str) -> Text:
        return Text("Search {path} for “{pattern}”.", path=path, pattern=arguments.pattern)

    def inspect(self, arguments: SearchArguments, context: ToolContext) -> CallInfo:
        if "\0" in arguments.pattern:
            raise ToolError("A pattern cannot hold a NUL character.")
        return super().inspect(arguments, context)

    async def work(self, arguments: SearchArguments, context: ToolContext, path: Path) -> str:
        async with self._slots:
            search = _Search(arguments, context, path, self._limit, rules_vary=self._rules_vary)
            try:
                await search.list_files(self.protected.private_in(context.workspace))
                await search.match_files()
            except child_process.Unreadable:
                raise ToolError(
                    "The search took too much time or memory. Use a simpler pattern or glob, or "
                    "search a smaller folder."
                ) from None
            finally:
                search.deadline = 0  # If the call is cancelled, this ends the thread that reads.
        return search.report()


class _Search:
    """The state of one call. Files are named by their paths relative to `_root`."""

    def __init__(
        self,
        arguments: SearchArguments,
        context: ToolContext,
        path: Path,
        limit: int,
        *,
        rules_vary: bool,
    ) -> None:
        self.deadline = time.monotonic() + SEARCH_SECONDS
        self._arguments, self._context, self._path = arguments, context, path
        self._root, self._top = locate(path, context)
        self._is_log = path.is_absolute()
        self._limit = logs.MAX_BYTES if self._is_log else limit
        # Judging a file takes several times as long as reading it, so ask only once if possible.
        self._may_read_all = not (rules_vary or self._is_log) and self._allows(arguments.path)
        self._pending: deque[str] = deque()
        self._lines: list[str] = []
        self._room = PAGE_CHARACTERS - 1000  # The rest is for the notes.
        self._hidden: Counter[str] = Counter()  # Matching lines that are not shown, by file.
        self._skipped: Counter[str] = Counter()
        self._searched = 0
        self._notes: dict[str, None] = {}

    async def list_files(self, private: list[str]) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        if not (self._root / self._top).is_dir():
            (self._root / self._top).lstat()  # This raises the error for a missing file.
            self._pending.append(str(self._top))
            return
        glob = self._arguments.glob or ("*.log" if self._is_log else "")
        question = {"root": str(self._root), "top": self._top.parts, "glob": glob}
        listing = await _ask_child(
            "list_files", json.dumps(question | {"private": private}).encode()
        )
        self._pending += listing["files"]
        self._skipped.update(ignored=listing["ignored"], unreadable=listing["unreadable"])
        if not listing["is_complete"]:
            self._note("The folder has too many files to list them all. Search its subfolders.")

    async def match_files(self) -> None:
        per_file = MAX_LINES if len(self._pending) == 1 else MAX_LINES_PER_FILE
        while self._pending and not self._is_full and time.monotonic() < self.deadline:
            names, batch = await asyncio.to_thread(self._read_batch)
            if not names:
                continue
            answer = await _ask_child("match_lines", batch, str(MAX_LINES), str(per_file))
            for index, count, lines in answer["found"]:
                self._add_matches(self._shown_name(names[index]), count, lines)
            if error := answer["syntax_error"]:
                self._note(f"The pattern was taken as plain text, since it is not valid: {error}.")
            if (index := answer["too_slow_at"]) is not None:
                self._note(
                    f"The pattern took too long at {self._shown_name(names[index])}, so the search "
                    "stopped there. Simplify it: avoid a repeat inside a repeat, as in (a+)+."
                )
                raise ToolError(self.report(is_finished=False))
            self._searched += len(names)

    def report(self, *, is_finished: bool = True) -> str:
        notes = list(self._notes)
        if self._hidden:
            most = ", ".join(f"{name[-100:]} ({n})" for name, n in self._hidden.most_common(3))
            notes.append(
                f"{self._hidden.total()} more matching lines are left out, most of them in {most}. "
                "Narrow the pattern, path or glob."
            )
        if self._pending:
            why = "The result is full" if self._is_full else "The time ran out"
            notes.append(f"{why}, so {len(self._pending)} more files were not searched.")
        skipped = [f"{n} {_SKIPPED[kind]}" for kind, n in self._skipped.items() if n]
        if skipped:
            notes.append(f"Not searched: {'; '.join(skipped)}.")
        lines = self._lines or ([self._no_matches()] if is_finished else [])
        return "\n".join([*lines, *(f"[{note}]" for note in notes)])

    @property
    def _is_full(self) -> bool:
        return len(self._lines) >= MAX_LINES or self._room <= 0

    def _no_matches(self) -> str:
        if not self._searched:
            glob = self._arguments.glob
            which = f" with the glob {glob[:200]!r}" if glob else ""
            return f"No matches: there is no file to search in {self._path}{which}."
        files = "1 file" if self._searched == 1 else f"{self._searched} files"
        return f"No matches in {files}. To ignore letter case, begin the pattern with (?i)."

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _add_matches(self, name: str, count: int, lines: list[tuple[int, str]]) -> None:
        for number, text in lines:
            if self._is_full:
                break
            self._lines.append(line := f"{name}:{number}:{text}")
            self._room -= len(line) + 1
            count -= 1
        if count:
            self._hidden[name] = count

    def _shown_name(self, name: str) -> str:
        return f"{logs.FOLDER}/{name}" if self._is_log else name

    def _read_batch(self) -> tuple[list[str], bytes]:
        """Read the next files. Returns their names, and the input for `match_lines`."""
        names, texts, size = [], [self._arguments.pattern.encode()], 0
        while self._pending and size < BATCH_BYTES and time.monotonic() < self.deadline:
            if (text := self._read(name := self._pending.popleft())) is not None:
                names.append(name)
                texts.append(self._context.mask(text).replace("\0", " ").encode(errors="replace"))
                size += len(text)
        return names, b"\0".join(texts)

    def _read(self, name: str) -> str | None:
        """Return a file's text as `read_file` decodes it, or count the file as skipped."""
        try:
            name.encode()  # A model could not name a file whose name is not UTF-8.
            # The rules come first, so that no result depends on a forbidden file's text.
            if not (self._may_read_all or self._allows(self._as_written(name))):
                why = "forbidden"
            elif (data := self._load(name)) is None:
                why = "large"
            elif (text := logs.decode(data) if self._is_log else _decode(data)) is None:
                why = "binary"
            else:
                return text
        except (OSError, UnicodeEncodeError):
            why = "unreadable"
        self._skipped[why] += 1
        return None

    def _allows(self, path: str) -> bool:
        return self._context.allows("read_file", {"path": path})

    def _load(self, name: str) -> bytes | None:
        with folders.open_file(self._root, tuple(name.split("/"))) as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= self._limit else None

    def _as_written(self, name: str) -> str:
        """Spell a file's path through the call's own `path`, since a rule may name a link in it."""
        below = name.removeprefix(str(self._top)).lstrip("/") if self._top.parts else name
        return posixpath.join(self._arguments.path, below) if below else self._arguments.path


def _decode(data: bytes) -> str | None:
    """Decode a text file. Returns None for a binary file or a document."""
    if documents.is_document(data):
        return None
    # Detecting an encoding is slow, and few files need it. ISO-2022 is valid UTF-8, with escapes.
    if b"\0" not in data and b"\x1b" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig").replace("\r\n", "\n")
    try:
        return documents.without_note(documents.plain_text(data))
    except documents.Unreadable:
        return None


async def _ask_child(function: str, data: bytes, *arguments: str) -> Any:
    path = f"tools.search_child:{function}"
    return json.loads(await child_process.run(path, data, *arguments, bounds=_BOUNDS))
