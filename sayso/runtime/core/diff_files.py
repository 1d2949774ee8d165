"""Splits a unified diff into its files, so that a card can list them."""

import re
from dataclasses import dataclass, field

from sayso.runtime.core.i18n import Text

_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_GIT_HEADER = "diff --git "
# How a header line starts, for each kind of change that the counts of lines do not reveal.
_KINDS = {
    "new file mode": Text("new"),
    "--- /dev/null": Text("new"),
    "deleted file mode": Text("deleted"),
    "+++ /dev/null": Text("deleted"),
    "old mode": Text("permissions changed"),
    "[A symbolic link": Text("symbolic link"),
    "[Binary file": Text("binary"),
}


@dataclass(slots=True)
class FileDiff:
    """The part of a diff that concerns one file."""

    path: str = ""  # Empty for text that comes before the first file.
    added: int = 0
    removed: int = 0
    kinds: list[Text] = field(default_factory=list)  # Such as "new" or "binary".
    lines: list[str] = field(default_factory=list)  # Every line of the part, headers included.


def split(diff: str) -> list[FileDiff]:
    """Return the parts of a diff, which together hold all of its lines.

    The lines of each hunk are counted, so that a file's content cannot pass for a header.
    """
    lines = diff.rstrip("\n").split("\n")
    files = [file := FileDiff()]
    old = new = 0  # How many lines of each version the current hunk still has.
    awaits_names = False  # A git header has opened the file, and `---` and `+++` may follow.
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        mark = line[:1]
        if (old > 0 or new > 0) and mark in ("+", "-", " "):
            old, new = old - (mark != "+"), new - (mark != "-")
            file.added += mark == "+"
            file.removed += mark == "-"
            file.lines.append(line)
            continue
        if hunk := _HUNK.match(line):
            old, new, awaits_names = int(hunk[1] or 1), int(hunk[2] or 1), False
        elif line.startswith(_GIT_HEADER):
            files.append(file := FileDiff(_git_path(line.removeprefix(_GIT_HEADER))))
            old, new, awaits_names = 0, 0, True
        elif line.startswith("--- ") and following.startswith("+++ ") and not awaits_names:
            files.append(file := FileDiff(_path(line[4:], following[4:])))
        for start, kind in _KINDS.items():
            if line.startswith(start) and kind not in file.kinds:
                file.kinds.append(kind)
        file.lines.append(line)
    return [file for file in files if file.lines]


def _git_path(names: str) -> str:
    """Return the path from `a/PATH b/PATH`. Any other form, such as a rename, is kept whole."""
    old, new = names[: len(names) // 2].strip('"'), names[len(names) // 2 + 1 :].strip('"')
    return new[2:] if (old[:2], new[:2], old[2:]) == ("a/", "b/", new[2:]) else names


def _path(old: str, new: str) -> str:
    if old.startswith("a/") and new == f"b/{old[2:]}":
        return new[2:]
    return old if new == "/dev/null" else new
