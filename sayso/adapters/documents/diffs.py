"""Unified diffs that show every change. Long texts can take cubic time, so a child does them."""

import difflib
import itertools
import json
import os
import re

from sayso.adapters import child_process
from sayso.runtime.models.projection import clip

SHORT_LINES, SHORT_CHARACTERS = 100, 100_000
COMPARING = child_process.Bounds(seconds=10)
# In a diff longer than this, long stretches of added or removed text are counted, not shown.
FOLD_CHARACTERS, FOLD_LINES, FOLD_LINE_CHARACTERS = 20_000, 20, 1000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


async def between(old: str | None, new: str, name: str) -> str:
    """`old` is None for a new file."""
    both = (old or "") + new
    if not old or (len(both) <= SHORT_CHARACTERS and both.count("\n") <= SHORT_LINES):
        return _unified(old, new, name)
    data = json.dumps([old, new, name]).encode()
    try:
        return (await child_process.run("documents.diffs:compare", data, bounds=COMPARING)).decode()
    except child_process.Unreadable:
        return (
            f"[The texts are too hard to compare. All {len(_LINE.findall(old)):,} lines of {name} "
            f"are replaced by {len(_LINE.findall(new)):,} lines.]"
        )


def compare(data: bytes) -> str:
    """In the child."""
    return _unified(*json.loads(data))


def _unified(old: str | None, new: str, name: str) -> str:
    source, old = "/dev/null" if old is None else name, old or ""
    if all(text.count("\n") == text.count("\r\n") for text in (old, new)):
        old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")  # No line end changes.
    lines = [
        line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"
        for line in difflib.unified_diff(_LINE.findall(old), _LINE.findall(new), source, name)
    ]
    if sum(map(len, lines)) > FOLD_CHARACTERS:
        lines[2:] = _folded(lines[2:])
    return "\n".join(lines)


def _folded(lines: list[str]) -> list[str]:
    groups = [list(group) for _, group in itertools.groupby(lines, lambda line: line[0])]
    replaced = set()
    for number, (old, new) in enumerate(itertools.pairwise(groups)):
        if (old[0][0], new[0][0]) == ("-", "+"):
            replaced |= {number, number + 1}
            _shorten_what_is_alike(old, new)
    shown: list[str] = []
    for number, stretch in enumerate(groups):
        if number not in replaced:
            stretch = [clip(line, FOLD_LINE_CHARACTERS) for line in stretch]
        if (more := len(stretch) - 2 * FOLD_LINES) > 1:
            verb = "added" if stretch[0][0] == "+" else "removed"
            stretch[FOLD_LINES:-FOLD_LINES] = [f"[{more:,} more lines are {verb} here]"]
        shown += stretch
    return shown


def _shorten_what_is_alike(old: list[str], new: list[str]) -> None:
    """In a long line and the one that replaces it, only the parts that are alike are left out."""
    for place in range(len(old)) if len(old) == len(new) else (0, -1):
        before, after = old[place][1:], new[place][1:]
        start = _alike(before, after)
        end = _alike(before[start:][::-1], after[start:][::-1])
        for lines, text in ((old, before), (new, after)):
            parts = (text[:start], text[start : len(text) - end], text[len(text) - end :])
            lines[place] = lines[place][0] + _brief(parts[0]) + parts[1] + _brief(parts[2])


def _alike(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are texts, not paths.


def _brief(unchanged: str) -> str:
    return clip(unchanged, FOLD_LINE_CHARACTERS // 4).replace("\n[", "[").replace("]\n", "]")
