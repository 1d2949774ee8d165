"""Reads git's small text files without running git."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

_MAX_BYTES = 2**20
_SECTION = re.compile(r'\s*\[\s*([\w-]+)(?:"(?:\\.|[^"\\])*"|[^\]"])*\]')
_REMOTE = re.compile(r'\s*\[\s*remote\s+"([\w./-]+)"', re.IGNORECASE)
_SETTING = re.compile(r'\s*([\w-]+)\s*=((?:"(?:\\.|[^"\\])*"|\\.|[^"\\#;])*)')
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b"}


def read_text(path: Path) -> str:
    """Return a regular file's text without its last line ending, or "" if it cannot be read."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return ""
            return os.fsdecode(file.read(_MAX_BYTES)).partition("\0")[0].rstrip("\r\n")
    except OSError:
        return ""


def settings(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each setting as `section.key` in lower case, without any subsection, and its value."""
    return ((key, value) for _, key, value in _settings(path))


def remotes(path: Path) -> dict[str, str]:
    """Return the address of each remote, by its name."""
    return {
        remote[1]: value
        for heading, key, value in _settings(path)
        if key == "remote.url" and (remote := _REMOTE.match(heading))
    }


def _settings(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each setting's heading as it is written, its key and its value."""
    heading, section = "", ""
    text = read_text(path).removeprefix("\ufeff").replace("\r\n", "\n")
    lines = iter(text.split("\n"))
    for line in lines:
        if header := _SECTION.match(line):
            heading, section, line = header[0], header[1], line[header.end() :]
        # A backslash at the end of a value, but not of a comment, continues it on the next line.
        while (found := _SETTING.match(line)) and re.fullmatch(r'(".*)?\\', line[found.end() :]):
            line = line[:-1] + next(lines, "")
        if found:
            value = re.sub(r'\\(.)|"', _unescape, found[2].strip())
            yield heading, f"{section}.{found[1]}".lower(), value


def _unescape(found: re.Match[str]) -> str:
    return _ESCAPES.get(found[1], found[1] or "")
