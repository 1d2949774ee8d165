"""Telegram: plain text with entities beside it, so nothing needs escaping."""

import re
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.measure import utf16_length
from sayso.channels.markup.parse import Run, Style, parse
from sayso.channels.markup.split import split

_MAX_UNITS = 4096
_MAX_ENTITIES = 100
_MAX_ADDRESSES = 8000  # Characters in all the links of a message; Telegram caps entities' size.
# An @ that starts a word. One that starts a segment of a web address is left to the address.
_MENTION = re.compile(r"(https?://(?:[\w-]+\.)+[a-z]{2,}/(?:[\w.-]*/)*@)|(?<!\w)@(?=\w|\Z)")


def render(markdown: str) -> list[Part]:
    return split(parse(markdown), _draw, _MAX_UNITS)


def _draw(runs: list[Run]) -> tuple[Part, float]:
    text = ""
    units = 0
    entities: list[dict[str, Any]] = []
    latest: dict[tuple[str, ...], dict[str, Any]] = {}
    for run in runs:
        kinds = _entities(run.style)
        is_code = any(kind["type"] in ("code", "pre") for kind in kinds)
        shown = run.text if is_code else _without_mentions(run.text)
        length = utf16_length(shown)
        for kind in kinds:
            key = tuple(kind.values())
            entity = latest.get(key)
            if entity and entity["offset"] + entity["length"] == units:
                entity["length"] += length
            else:
                latest[key] = {**kind, "offset": units, "length": length}
                entities.append(latest[key])
        text += shown
        units += length
    addresses = sum(len(entity.get("url", "")) for entity in entities)
    fullness = max(units / _MAX_UNITS, len(entities) / _MAX_ENTITIES, addresses / _MAX_ADDRESSES)
    return Part(text, {"text": text, "entities": entities} if entities else None), fullness


def _without_mentions(text: str) -> str:
    if "@" not in text:
        return text
    return _MENTION.sub(lambda found: found[1] or "@\N{WORD JOINER}", text)


def _entities(style: Style) -> list[dict[str, str]]:
    if style.fence is not None:
        return [{"type": "pre", "language": style.fence} if style.fence else {"type": "pre"}]
    entities = [{"type": "blockquote"}] if style.quote else []
    # Code combines with neither a link nor emphasis.
    if style.url:
        entities.append({"type": "text_link", "url": style.url})
    elif style.code:
        return [*entities, {"type": "code"}]
    emphasis = {"bold": style.bold, "italic": style.italic, "strikethrough": style.strike}
    return entities + [{"type": name} for name, is_on in emphasis.items() if is_on]
