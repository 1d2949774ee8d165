"""Puts the files that the agent has changed on a card, and binds the approval to them.

A command with a credential or an open network may run any of those files, with its own rights.
"""

from collections.abc import Sequence

from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Pin, digest
from sayso.runtime.ports.snapshots import AllChanges

PIN_PATH = "."  # One pin stands for all of the files.
MAX_NAMED, MAX_LINES = 200, 5000
_SHORT_DIGEST = 8


def pin(changes: AllChanges) -> Pin:
    """Return the pin. Its text has a line for each file, so a later card can show what differs."""
    lines = [
        f"{path} ({state[:_SHORT_DIGEST] or 'deleted'})" for path, state in changes.files.items()
    ]
    if changes.hidden:
        lines.append(f"Ignored files and git's data ({changes.hidden_digest[:_SHORT_DIGEST]})")
    state = digest(dict(changes.files), changes.hidden_digest) if lines else None
    text = "\n".join(lines) if len(lines) <= MAX_LINES else None
    return Pin(PIN_PATH, state, script=True, text=text)


def is_among(pins: Sequence[Pin] | None) -> bool:
    return any(each.path == PIN_PATH for each in pins or ())


def without_empty_pin(pins: Sequence[Pin]) -> list[Pin]:
    """Leave out the pin if it says that the agent has changed no file."""
    return [each for each in pins if (each.path, each.digest) != (PIN_PATH, None)]


def add_to(summary: str, changes: AllChanges) -> str:
    """Add a line about the files to a card's summary."""
    paths, parts = list(changes.files), list[str]()
    if paths:
        named = ", ".join(paths[:MAX_NAMED])
        parts.append(Text("In this conversation the agent has changed: {files}.", files=named))
    if len(paths) > MAX_NAMED:
        count = f"{len(paths) - MAX_NAMED:,}"
        parts.append(Text("{count} more changed files are not named here.", count=count))
    if changes.hidden:
        count = f"{changes.hidden:,}"
        parts.append(Text("Changed files that are ignored, or git's own: {count}.", count=count))
    if not changes.is_complete:
        parts.append(Text("The workspace lacks a checkpoint, so changes may be missing here."))
    return Text("{summary}\n{more}", summary=summary, more=sentences(*parts)) if parts else summary
