"""The two steps of `search_files` that run in a child process: listing files and matching lines.

A model writes the regular expression and the glob, and it can write a .gitignore file too. Each of
them can take unlimited time to match, which in the gateway's process would stop every conversation.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import regex
from pathspec import GitIgnoreSpec

from sayso.runtime.core import folders
from sayso.runtime.core.folders import Parts

MAX_LISTED = 200_000
LIST_SECONDS = 10
MAX_IGNORE_BYTES = 2**20
MATCH_SECONDS = 5  # Of CPU time, for one batch. An ordinary pattern needs a tenth of that.
LINE_CHARACTERS = 240
# A pattern without anchors or repeats. It can be tried on a whole file first, which is much faster.
_PLAIN = re.compile(r"""(?:\(\?i\))?(?:[\w .|:=,'"/<>@#-]|\\\W|\\b)*""")

# The ignore files that apply in a folder, outermost first, each with the depth of its own folder.
IgnoreRules = tuple[tuple[int, GitIgnoreSpec], ...]


def list_files(question: bytes) -> str:
    """List the regular files below a folder that match a glob and are not ignored."""
    asked = json.loads(question)
    listing = _Listing(Path(asked["root"]), set(asked["private"]))
    top, matches_glob = tuple(asked["top"]), _glob_matcher(asked["glob"])
    deadline = time.monotonic() + LIST_SECONDS
    files: list[str] = []
    is_complete = True
    # A pattern can take too long on a single name, so a timer ends the child too.
    signal.setitimer(signal.ITIMER_VIRTUAL, LIST_SECONDS + 1)
    for parts in listing.walk(top):
        if len(files) >= MAX_LISTED or time.monotonic() > deadline:
            is_complete = False
            break
        # A model may write the glob relative to the workspace, or to the folder that it searches.
        if matches_glob("/".join(parts), "/".join(parts[len(top) :])):
            files.append("/".join(parts))
    counts = {"ignored": listing.ignored, "unreadable": listing.unreadable}
    return json.dumps({"files": files, "is_complete": is_complete} | counts)


class _Listing:
    """Walks a folder without following links, and counts the entries that it leaves out."""

    def __init__(self, root: Path, private: set[str]) -> None:
        self._root, self._private = root, private
        self.ignored = self.unreadable = 0

    def walk(self, top: Parts) -> Iterator[Parts]:
        pending = [(top, self._rules_above(top))]
        while pending:
            folder, rules = pending.pop()
            entries = self._entries(folder)
            if (".gitignore", False) in entries:
                rules += self._read_rules(folder, (".gitignore",))
            subfolders = []
            for name, is_folder in entries:
                parts = (*folder, name)
                if name.casefold() == ".git" or "/".join(parts).casefold() in self._private:
                    continue
                if _is_ignored(rules, parts, is_folder=is_folder):
                    self.ignored += 1
                elif is_folder:
                    subfolders.append((parts, rules))
                else:
                    yield parts
            pending += reversed(subfolders)

    def _entries(self, folder: Parts) -> list[tuple[str, bool]]:
        """Return the name of each file and subfolder, and whether it is a folder."""
        try:
            with folders.open_folder(self._root, folder) as opened, os.scandir(opened) as entries:
                return sorted(
                    (entry.name, is_folder)
                    for entry in entries
                    if (is_folder := entry.is_dir(follow_symlinks=False))
                    or entry.is_file(follow_symlinks=False)
                )
        except OSError:
            self.unreadable += 1
            return []

    def _rules_above(self, top: Parts) -> IgnoreRules:
        """Return the rules that `top` inherits. An ignored folder is searched if it is named."""
        rules = self._read_rules((), (".git", "info", "exclude"))
        for depth in range(len(top)):
            rules += self._read_rules(top[:depth], (".gitignore",))
            if _is_ignored(rules, top[: depth + 1], is_folder=True):
                rules = ()
        return rules

    def _read_rules(self, folder: Parts, file: Parts) -> IgnoreRules:
        try:
            with folders.open_file(self._root, (*folder, *file)) as opened:
                text = opened.read(MAX_IGNORE_BYTES).decode("utf-8-sig", "surrogateescape")
        except OSError:
            return ()
        patterns: list[Any] = []
        for line in text.splitlines():
            with contextlib.suppress(ValueError, re.error):  # Git skips a faulty line too.
                patterns += GitIgnoreSpec.from_lines([line], backend="simple").patterns
        return ((len(folder), GitIgnoreSpec(patterns, backend="simple")),)


def _is_ignored(rules: IgnoreRules, parts: Parts, *, is_folder: bool) -> bool:
    """The innermost ignore file that says anything about a path decides."""
    for depth, spec in reversed(rules):
        verdict = spec.check_file("/".join(parts[depth:]) + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _glob_matcher(glob: str) -> Callable[..., bool]:
    """Return a test of whether any spelling of a path matches. A leading `!` inverts the glob."""
    if not (glob := glob.strip()):
        return lambda *spellings: True
    is_inverted = glob.startswith("!")
    alternatives = _expand_braces(_join_accents(glob).removeprefix("!").removeprefix("./"))
    # In the syntax of .gitignore, which has the usual meaning of `*.py` and of `src/**/*.py`.
    spec = GitIgnoreSpec.from_lines(alternatives, backend="simple")
    return lambda *spellings: (
        any(map(spec.match_file, map(_join_accents, spellings))) != is_inverted
    )


def _join_accents(text: str) -> str:
    """Some programs store an accented letter as a plain letter and a separate accent."""
    return unicodedata.normalize("NFC", text)


def _expand_braces(glob: str) -> list[str]:
    """Turn `*.{ts,tsx}` into `*.ts` and `*.tsx`."""
    if not (group := re.search(r"\{([^{}]*,[^{}]*)\}", glob)):
        return [glob]
    before, after = glob[: group.start()], glob[group.end() :]
    options = group[1].split(",")
    return [one for option in options for one in _expand_braces(before + option.strip() + after)]


def match_lines(batch: bytes, most_lines: str, most_per_file: str) -> str:
    """Match a pattern against each line of some texts.

    `batch` is the pattern and the texts, separated by NUL. For each text with a match, the answer
    has its index, its number of matching lines, and the first of those lines with their numbers.
    """
    first, *texts = batch.split(b"\0")
    pattern = _join_accents(first.decode())
    found: list[tuple[int, int, list[tuple[int, str]]]] = []
    index, room, syntax_error, too_slow_at = 0, int(most_lines), None, None
    signal.signal(signal.SIGVTALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, MATCH_SECONDS)
    try:
        try:
            compiled = regex.compile(pattern)
        except regex.error as error:  # A model that writes `price(` means those characters.
            compiled, syntax_error = regex.compile(regex.escape(pattern)), str(error)
        is_plain = _PLAIN.fullmatch(compiled.pattern)
        for index, data in enumerate(texts):
            text = data.decode() if pattern.isascii() else _join_accents(data.decode())
            if not text or (is_plain and not compiled.search(text)):
                continue
            lines = text.removesuffix("\n").split("\n")
            numbers = list(itertools.compress(itertools.count(1), map(compiled.search, lines)))
            if numbers:
                listed = numbers[: min(room, int(most_per_file))]
                shown = [(number, _excerpt(lines[number - 1], compiled)) for number in listed]
                found.append((index, len(numbers), shown))
                room -= len(shown)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TimeoutError:
        too_slow_at = index
    return json.dumps({"found": found, "syntax_error": syntax_error, "too_slow_at": too_slow_at})


def _raise_timeout(number: int, frame: FrameType | None) -> None:
    raise TimeoutError


def _excerpt(line: str, compiled: regex.Pattern[str]) -> str:
    """Shorten a long line to the part around its first match."""
    if len(line) <= LINE_CHARACTERS or not (match := compiled.search(line)):
        return line
    start = max(match.start() - LINE_CHARACTERS // 3, 0)
    end = start + LINE_CHARACTERS
    return f"{'…' if start else ''}{line[start:end]}{'…' if end < len(line) else ''}"
