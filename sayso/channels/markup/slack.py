"""Slack: one `rich_text` block a message, in which text stays text and nothing pings."""

import html
from itertools import groupby
from typing import Any

from sayso.channels.markup import Part
from sayso.channels.markup.grammar import URL
from sayso.channels.markup.parse import Run, parse, spelled_out
from sayso.channels.markup.split import split

_MAX_BYTES = 4000  # Of the escaped text in `chat.update`; blocks may hold far more.
_STYLES = ("bold", "italic", "strike", "code")


def render(markdown: str) -> list[Part]:
    return split(parse(markdown), _draw, _MAX_BYTES)


def _draw(runs: list[Run]) -> tuple[Part, float]:
    sections: list[dict[str, Any]] = []
    for (quote, fence), group in groupby(runs, lambda run: (run.style.quote, run.style.fence)):
        if fence is not None:
            code = [{"type": "text", "text": run.text} for run in group]
            language = {"language": fence} if fence else {}
            sections.append({"type": "rich_text_preformatted", "elements": code, **language})
        elif elements := _elements(list(group)):
            kind = "rich_text_quote" if quote else "rich_text_section"
            sections.append({"type": kind, "elements": elements})
    plain = "".join(map(spelled_out, runs))
    size = len(html.escape(plain, quote=False).encode())
    return Part(plain, [{"type": "rich_text", "elements": sections}]), size / _MAX_BYTES


def _elements(runs: list[Run]) -> list[dict[str, Any]]:
    # A section starts and ends its own line.
    runs[0] = Run(runs[0].text.lstrip("\n"), runs[0].style)
    runs[-1] = Run(runs[-1].text.rstrip("\n"), runs[-1].style)
    elements = []
    for text, style, _ in runs:
        flags = {name: True for name in _STYLES if getattr(style, name)}
        for piece, url in [(text, style.url)] if style.url or style.code else _find_links(text):
            element: dict[str, Any] = {"type": "link", "url": url} if url else {"type": "text"}
            if flags:
                element["style"] = flags
            if piece:
                elements.append(element | {"text": piece})
    return elements


def _find_links(text: str) -> list[tuple[str, str]]:
    """Pieces of text with their address, if any: Slack does not link a bare one in a block."""
    pieces = []
    position = 0
    for url in URL.finditer(text):
        pieces += [(text[position : url.start()], ""), (url[0], url[0])]
        position = url.end()
    return [*pieces, (text[position:], "")]
