"""Renders Markdown as Slack `rich_text` blocks, in which text is literal and pings nobody."""

import html
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.parse import URL, Span, as_plain_text, mentions_in, parse
from sayso.channels.markup.split import split
from sayso.runtime.core.values import Mention

_MAX_BYTES = 4000  # The limit of `chat.update` on the escaped text. Blocks may hold far more.
_STYLES = ("bold", "italic", "strike", "code")


def render(markdown: str, mentions: Sequence[Mention] = ()) -> list[Part]:
    return split(parse(markdown, mentions), _render_part, _MAX_BYTES)


def _render_part(spans: list[Span]) -> tuple[Part, float]:
    sections: list[dict[str, Any]] = []
    for (quote, fence), group in groupby(spans, lambda span: (span.style.quote, span.style.fence)):
        if fence is not None:
            code = [{"type": "text", "text": span.text} for span in group]
            language = {"language": fence} if fence else {}
            sections.append({"type": "rich_text_preformatted", "elements": code, **language})
        elif elements := _elements(list(group)):
            kind = "rich_text_quote" if quote else "rich_text_section"
            sections.append({"type": kind, "elements": elements})
    plain = "".join(map(as_plain_text, spans))
    size = len(html.escape(plain, quote=False).encode())
    blocks = [{"type": "rich_text", "elements": sections}]
    return Part(plain, blocks, mentions_in(spans)), size / _MAX_BYTES


def _elements(spans: list[Span]) -> list[dict[str, Any]]:
    # A section starts and ends its own line.
    spans[0] = Span(spans[0].text.lstrip("\n"), spans[0].style)
    spans[-1] = Span(spans[-1].text.rstrip("\n"), spans[-1].style)
    elements: list[dict[str, Any]] = []
    for text, style, _ in spans:
        if mention := style.mention:
            kind = "usergroup" if mention.is_group else "user"
            elements.append({"type": kind, f"{kind}_id": mention.id})
            continue
        flags = {name: True for name in _STYLES if getattr(style, name)}
        for piece, url in [(text, style.url)] if style.url or style.code else _find_links(text):
            element: dict[str, Any] = {"type": "link", "url": url} if url else {"type": "text"}
            if flags:
                element["style"] = flags
            if piece:
                elements.append(element | {"text": piece})
    return elements


def _find_links(text: str) -> list[tuple[str, str]]:
    """Split text into pieces, each with its URL or an empty string.

    Slack does not link a bare URL inside a block.
    """
    pieces = []
    position = 0
    for url in URL.finditer(text):
        pieces += [(text[position : url.start()], ""), (url[0], url[0])]
        position = url.end()
    return [*pieces, (text[position:], "")]
