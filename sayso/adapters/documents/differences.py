"""Unified diffs. Comparing can take cubic time, so long texts go to the child."""

import difflib
import json

from sayso.adapters import child

SHORT_LINES, SHORT_CHARACTERS = 100, 100_000
COMPARING = child.Bounds(seconds=10)


async def between(old: str | None, new: str, name: str) -> str:
    """`old` is None for a new file. Raises `Unreadable`."""
    both = (old or "") + new
    if len(both) <= SHORT_CHARACTERS and len(both.splitlines()) <= SHORT_LINES:
        return _unified(old, new, name)
    data = json.dumps([old, new, name]).encode()
    return (await child.run("documents.differences:compare", data, bounds=COMPARING)).decode()


def compare(data: bytes) -> str:
    """In the child."""
    return _unified(*json.loads(data))


def _unified(old: str | None, new: str, name: str) -> str:
    source = "/dev/null" if old is None else name
    lines = (old or "").splitlines(), new.splitlines()
    return "\n".join(difflib.unified_diff(*lines, source, name, lineterm=""))
