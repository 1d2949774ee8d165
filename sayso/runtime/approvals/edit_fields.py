"""Turns a call's arguments into text fields that a person can edit, and the fields back again.

A text argument is shown as it is, and any other as JSON. An argument whose field was not changed
keeps its exact value, whatever the form did to its line endings.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import orjson

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.values import Json


@dataclass(frozen=True, slots=True)
class EditField:
    """One argument of a call, or one that its tool would also take."""

    name: str
    text: str
    is_given: bool  # Whether the call has this argument.
    is_required: bool
    is_text: bool  # False if the field holds JSON.


def fields_of(arguments: Json, schema: Json) -> list[EditField]:
    """Return a field for each of the call's arguments, and then for the tool's other ones."""
    properties, required = schema.get("properties") or {}, schema.get("required") or ()
    fields = []
    for name in dict.fromkeys((*arguments, *properties)):
        if (value := arguments.get(name)) is None:
            text, is_text = "", _takes_text(properties.get(name))
        elif isinstance(value, str):
            text, is_text = value, True
        else:
            text, is_text = orjson.dumps(value).decode(), False
        fields.append(EditField(name, text, name in arguments, name in required, is_text))
    return fields


def hint_for(field: EditField) -> str:
    if field.is_text:
        return "" if field.is_required else tr("Optional")
    return tr("As JSON") if field.is_required else tr("Optional, as JSON")


def with_texts(arguments: Json, fields: list[EditField], texts: Mapping[str, str]) -> Json:
    """Return the arguments with these fields' new texts. Emptying an optional field removes it."""
    known, edited = {field.name: field for field in fields}, dict(arguments)
    for name, text in texts.items():
        if (field := known.get(name)) is None:
            why = Text(
                "There is no argument {name}. The arguments are: {names}.",
                name=name[:100],
                names=", ".join(known),
            )
            raise Invalid(why)
        if is_unchanged(field, text):
            continue
        if not (text.strip() or (field.is_required and field.is_text)):
            edited.pop(name, None)
        else:
            edited[name] = _with_line_endings(field, text) if field.is_text else _parse(name, text)
    return edited


def is_unchanged(field: EditField, text: str) -> bool:
    """Whether this is the field's text, except for what a form may trim or convert."""
    before, after = (value.replace("\r\n", "\n") for value in (field.text, text))
    return after in (before, before.rstrip(), before.strip())


def _takes_text(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    return "string" in kinds or any(map(_takes_text, schema.get("anyOf") or ()))


def _with_line_endings(field: EditField, text: str) -> str:
    """Give a text the line endings of the one that it replaces, including the last one."""
    text = text.replace("\r\n", "\n")
    if text and field.text.endswith("\n") and not text.endswith("\n"):
        text += "\n"
    uses_crlf = 0 < field.text.count("\r\n") == field.text.count("\n")
    return text.replace("\n", "\r\n") if uses_crlf else text


def _parse(name: str, text: str) -> object:
    """Read a field's JSON. Other words stay text, which the tool then accepts or refuses."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if text.lstrip().startswith(("[", "{")):
            why = Text("{name} is not valid JSON: {error}.", name=name, error=error)
            raise Invalid(why, field=name) from None
        return text.strip()
