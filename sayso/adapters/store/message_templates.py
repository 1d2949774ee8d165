"""Stores the templates and values of messages, so that they can be translated when they are read.

A field that can hold a `Text` has a second column, FIELD_templates. The field's own column holds
the English. The second column holds a JSON list with the template and values of each `Text` in
the field, or NULL if there is none. `Rows` always writes the two columns together, so deleting
or replacing a message also removes its values.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Vote


def column_for(field: str) -> str:
    return f"{field}_templates"


def dump(value: object) -> str | None:
    """Return the second column for a message, a tuple of messages or votes, or an event's data."""
    if value is None:
        return None
    parts: Iterable[object] = (value,)
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, tuple):
        parts = (item.reason if isinstance(item, Vote) else item for item in value)
    texts = [part.to_json() for part in parts if type(part) is Text]
    return json.dumps(texts) if texts else None


def restore(value: object, dumped: str) -> object:
    """Turn the strings in a field's value back into the `Text`s that `dump` found there.

    A template is used only if it gives the stored English, so it cannot change what a row says.
    """
    try:
        texts: dict[str, Text] = {text: text for text in map(Text.from_json, json.loads(dumped))}
    except (ValueError, TypeError, AttributeError):  # The column is damaged. The English is not.
        return value

    def restore_part(part: Any) -> Any:
        if isinstance(part, Vote):
            return replace(part, reason=restore_part(part.reason))
        return texts.get(part, part) if isinstance(part, str) else part

    if isinstance(value, dict):
        return {key: restore_part(part) for key, part in value.items()}
    return tuple(map(restore_part, value)) if isinstance(value, tuple) else restore_part(value)
