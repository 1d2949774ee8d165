"""Unified diffs that show every change.

Comparing long texts can take cubic time, so that is done in a child process with a time limit.
"""

import difflib
import itertools
import json
import os
import re

from sayso.adapters import child_process
from sayso.runtime.models.projection import clip

SHORT_LINES, SHORT_CHARACTERS = 100, 100_000
COMPARING = child_process.Bounds(seconds=10)
# In a diff longer than this, long stretches of removed text are counted, not shown. Added text is
# always shown, because the card shows it nowhere else.
FOLD_CHARACTERS, FOLD_LINES, FOLD_LINE_CHARACTERS = 20_000, 20, 1000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


async def between(old: str | None, new: str, name: str) -> str:
    """Return a unified diff. `old` is None for a new file."""
    both = (old or "") + new
    if not old or (len(both) <= SHORT_CHARACTERS and both.count("\n") <= SHORT_LINES):
        return _unified_diff(old, new, name)
    data = json.dumps([old, new, name]).encode()
    try:
        return (await child_process.run("documents.diffs:compare", data, bounds=COMPARING)).decode()
    except child_process.Unreadable:
        return (
            f"[The texts are too hard to compare. All {len(_LINE.findall(old)):,} lines of {name} "
            f"are replaced by {len(_LINE.findall(new)):,} lines.]"
        )


def compare(data: bytes) -> str:
    """The part of `between` that runs in the child process."""
    return _unified_diff(*json.loads(data))


def _unified_diff(old: str | None, new: str, name: str) -> str:
    source, old = "/dev/null" if old is None else name, old or ""
    if all(text.count("\n") == text.count("\r\n") for text in (old, new)):
        # The line endings did not change, so hide them.
        old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
    lines = [
        line[:-1] if line.endswith("\n") else f"{line}\n\\ No newline at end of file"
        for line in difflib.unified_diff(_LINE.findall(old), _LINE.findall(new), source, name)
    ]
    if sum(map(len, lines)) > FOLD_CHARACTERS:
        lines[2:] = _fold(lines[2:])
    return "\n".join(lines)


def _fold(lines: list[str]) -> list[str]:
    groups = [list(group) for _, group in itertools.groupby(lines, lambda line: line[0])]
    replaced = set()
    for number, (old, new) in enumerate(itertools.pairwise(groups)):
        if (old[0][0], new[0][0]) == ("-", "+"):
            replaced |= {number, number + 1}
            _shorten_common_parts(old, new)
    shown: list[str] = []
    for number, stretch in enumerate(groups):
        is_added = stretch[0][0] == "+"
        if number not in replaced and not is_added:
            stretch = [clip(line, FOLD_LINE_CHARACTERS) for line in stretch]
        if (more := len(stretch) - 2 * FOLD_LINES) > 1 and not is_added:
            stretch[FOLD_LINES:-FOLD_LINES] = [f"[{more:,} more lines are removed here]"]
        shown += stretch
    return shown


def _shorten_common_parts(old: list[str], new: list[str]) -> None:
    """In a long line and its replacement, shorten only the start and the end that they share."""
    for index in range(len(old)) if len(old) == len(new) else (0, -1):
        before, after = old[index][1:], new[index][1:]
        start = _common_prefix_length(before, after)
        end = _common_prefix_length(before[start:][::-1], after[start:][::-1])
        for lines, text in ((old, before), (new, after)):
            parts = (text[:start], text[start : len(text) - end], text[len(text) - end :])
            lines[index] = (
                lines[index][0] + _abbreviate(parts[0]) + parts[1] + _abbreviate(parts[2])
            )


def _common_prefix_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  These are texts, not paths.


def _abbreviate(unchanged: str) -> str:
    return clip(unchanged, FOLD_LINE_CHARACTERS // 4).replace("\n[", "[").replace("]\n", "]")
