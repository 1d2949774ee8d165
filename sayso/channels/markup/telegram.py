"""Renders Markdown for Telegram as plain text with a list of entities, so nothing is escaped."""

import re
from collections.abc import Sequence
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.layout import utf16_length
from sayso.channels.markup.parse import Span, Style, mentions_in, parse
from sayso.channels.markup.split import split
from sayso.runtime.core.values import Mention

_MAX_UNITS = 4096
_MAX_ENTITIES = 100
# For all the links of a message, as Telegram limits the size of entities.
_MAX_URL_CHARACTERS = 8000
# Finds an @ that starts a word. The first group matches an @ in a URL's path, which is kept.
_MENTION = re.compile(r"(https?://(?:[\w-]+\.)+[a-z]{2,}/(?:[\w.-]*/)*@)|(?<!\w)@(?=\w|\Z)")


def render(markdown: str, mentions: Sequence[Mention] = ()) -> list[Part]:
    return split(parse(markdown, mentions), _render_part, _MAX_UNITS)


def _render_part(spans: list[Span]) -> tuple[Part, float]:
    text = ""
    units = 0
    entities: list[dict[str, Any]] = []
    latest: dict[tuple[str, ...], dict[str, Any]] = {}
    for span in spans:
        kinds = _entities(span.style)
        is_code = any(kind["type"] in ("code", "pre") for kind in kinds)
        shown = span.text if is_code else _without_mentions(span.text)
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
    url_characters = sum(len(entity.get("url", "")) for entity in entities)
    fullness = max(
        units / _MAX_UNITS, len(entities) / _MAX_ENTITIES, url_characters / _MAX_URL_CHARACTERS
    )
    rich = {"text": text, "entities": entities} if entities else None
    return Part(text, rich, mentions_in(spans)), fullness


def _without_mentions(text: str) -> str:
    if "@" not in text:
        return text
    return _MENTION.sub(lambda found: found[1] or "@\N{WORD JOINER}", text)


def _entities(style: Style) -> list[dict[str, str]]:
    if style.fence is not None:
        return [{"type": "pre", "language": style.fence} if style.fence else {"type": "pre"}]
    if style.mention:
        return [{"type": "text_link", "url": f"tg://user?id={style.mention.id}"}]
    entities = [{"type": "blockquote"}] if style.quote else []
    # Code combines with neither a link nor emphasis.
    if style.url:
        entities.append({"type": "text_link", "url": style.url})
    elif style.code:
        return [*entities, {"type": "code"}]
    emphasis = {"bold": style.bold, "italic": style.italic, "strikethrough": style.strike}
    return entities + [{"type": name} for name, is_on in emphasis.items() if is_on]
