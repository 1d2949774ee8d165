"""Reads the changes to a call that a person typed in a chat, and undoes what a keyboard did."""

import re
from contextlib import suppress

import orjson

from sayso.runtime.approvals.edit_fields import EditField
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text

_FENCED = re.compile(r"```(?:[a-z]*\n)?((?:(?!```).)*?)\n?```|`([^`]+)`", re.DOTALL)
_QUOTES = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00a0": " "}
_DASH = re.compile("(?<!\\S)\u2014")  # A phone makes this of the two hyphens before an option.


def read(typed: str, fields: list[EditField]) -> dict[str, str]:
    """Return the new text of each field that a message changes.

    The message is lines of `name: value`, or a JSON object of changes, or else the new value of the
    call's main argument.
    """
    typed, known = _unfenced(typed), {field.name: field for field in fields}
    if changes := _as_json(typed, known):
        return changes
    label = re.compile(rf"^({'|'.join(map(re.escape, known))})(?::(?=\s|$)|：)", re.MULTILINE)
    if known and label.match(typed):
        names_and_texts = label.split(typed)[1:]
        names, texts = names_and_texts[::2], names_and_texts[1::2]
        if twice := next((name for name in known if names.count(name) > 1), None):
            raise Invalid(Text("{name} is given twice.", name=twice))
        return dict(zip(names, map(_unfenced, texts), strict=True))
    if main := main_field(fields):
        return {main.name: typed}
    names_shown = ", ".join(known)
    raise Invalid(Text("Begin with an argument's name and a colon: {names}.", names=names_shown))


def main_field(fields: list[EditField]) -> EditField | None:
    """Return the argument that a bare value is for: the only required one, or the only one."""
    candidates = [f for f in fields if f.is_required] or [f for f in fields if f.is_given]
    return candidates[0] if len(candidates) == 1 else None


def straightened(field: EditField, text: str) -> str:
    """Undo a keyboard's typographic quotes and dashes in a command or in JSON.

    Prose is left alone, and so is any such character that the argument had before.
    """
    if field.name != "command" and (field.is_text or _load(text) is not None):
        return text
    plain = text.translate(
        {ord(mark): to for mark, to in _QUOTES.items() if mark not in field.text}
    )
    return plain if "\u2014" in field.text else _DASH.sub("--", plain)


def _unfenced(text: str) -> str:
    """Remove the backticks that some clients leave around a piece of code."""
    if found := _FENCED.fullmatch(text := text.strip()):
        return found[2] or found[1]
    return text


def _as_json(typed: str, known: dict[str, EditField]) -> dict[str, str] | None:
    if not typed.startswith("{"):
        return None
    changes = _load(typed) or _load(typed.translate(str.maketrans(_QUOTES)))
    if not isinstance(changes, dict) or known.keys().isdisjoint(changes):
        return None  # It may be the value of an argument.

    def as_text(value: object) -> str:
        if value is None:
            return ""
        return value if isinstance(value, str) else orjson.dumps(value).decode()

    return {name: as_text(value) for name, value in changes.items()}


def _load(text: str) -> object:
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    return None
