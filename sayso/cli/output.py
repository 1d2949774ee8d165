"""Prints the output of commands: lines, JSON and tables."""

import json
from collections.abc import Mapping, Sequence

from sayso.runtime.core.safe_text import reveal_hidden


def say(line: str) -> None:
    print(line, flush=True)


def printable(line: str) -> str:
    """Remove control characters, so that text from a server cannot control the terminal."""
    return "".join(filter(str.isprintable, line))


def say_json(value: object) -> None:
    """Print JSON in ASCII, so that its text cannot control the terminal."""
    say(json.dumps(value, indent=2))


def tabulate(rows: Sequence[Mapping[str, object]], empty: str, as_json: bool) -> None:
    """Print rows as a table or as JSON. If there are none, a table is replaced by `empty`.

    Each cell is put on one line, with its control characters made visible.
    """
    if as_json:
        say_json(rows)
        return
    if not rows:
        say(empty)
        return
    cells = [[name.upper() for name in rows[0]]]
    cells += [[reveal_hidden(_cell(value)) for value in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, list):
        value = ", ".join(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return " ".join(text.split()) if value else "-"
