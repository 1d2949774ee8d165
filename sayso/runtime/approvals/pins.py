"""Compares the files that an approval or a grant is bound to with their current state."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.runtime.approvals.changed_files import PIN_PATH
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Pin

MAX_NAMED = 5


@dataclass(frozen=True, slots=True)
class Change:
    """A file that differs from its approved state."""

    before: Pin | None  # None if the approval did not cover this path, or recorded no files.
    now: Pin


def changes(
    approved: Sequence[Pin] | None, now: Sequence[Pin], approved_at: float, *, grant: bool = False
) -> list[Change]:
    """Return the files that differ from what was approved.

    A grant is used many times, so for a file that the call changes, it is bound to the path and not
    the content. If the approval recorded no files, their modification times are compared instead.
    """
    compared = [pin for pin in now if pin.script or not grant]
    if approved is None:
        return [Change(None, pin) for pin in compared if pin.changed_at > approved_at]
    before = {pin.path: pin for pin in approved}
    return [
        Change(before.get(pin.path), pin)
        for pin in now
        if (pin.path not in before and (pin.path, pin.digest) != (PIN_PATH, None))
        or (pin.path in before and pin in compared and pin.digest != before[pin.path].digest)
    ]


def names(found: Sequence[Change]) -> str:
    if not (paths := [change.now.path for change in found if change.now.path != PIN_PATH]):
        return Text("the agent's files")
    return ", ".join(paths[:MAX_NAMED]) + (", …" if len(paths) > MAX_NAMED else "")


def diff(found: Sequence[Change]) -> str:
    """Show how each file has changed since the approval.

    This can be slow, so call it in a thread.
    """
    return "\n".join(map(_diff, found))


def _diff(change: Change) -> str:
    before, now = change.before, change.now
    name = "the list of the agent's files" if now.path == PIN_PATH else now.path
    heading = f"[How {name} has changed since the earlier approval]"
    old = "" if before is None or before.digest is None else before.text
    new = "" if now.digest is None else now.text
    if old is None or new is None:
        return f"{heading}\n[It is too long to compare, or is not text.]"
    if before is None:
        heading = f"[The whole of {name}, as it is now]"
    lines = list(difflib.unified_diff(old.split("\n"), new.split("\n"), lineterm=""))[2:]
    return "\n".join([heading, *(lines or ["[Only a secret in it, or its encoding, differs.]"])])
