"""Renders Markdown for Matrix as HTML, with a plain text for clients and notifications."""

import json
import re
from collections.abc import Sequence
from html import escape
from itertools import groupby
from urllib.parse import quote

from sayso.channels.markup import Part
from sayso.channels.markup.parse import Span, as_plain_text, mentions_in, parse
from sayso.channels.markup.split import split
from sayso.runtime.core.values import Mention

_MAX_CHARACTERS = 16_000
# An event holds 65,536 bytes. Encryption adds a third, and the buttons and the envelope need room.
_MAX_BYTES = 36_000
_LINK_TO_USER = re.compile(r"https?://matrix\.to/?#/(@|%40)", re.IGNORECASE)


def render(markdown: str, mentions: Sequence[Mention] = ()) -> list[Part]:
    return split(parse(markdown, mentions), _render_part, _MAX_CHARACTERS)


def link_to(*ids: str) -> str:
    """Return the address that clients open as a user, a room, or an event in a room."""
    return "https://matrix.to/#/" + "/".join(quote(each, safe="@:!$") for each in ids)


def as_html(text: str) -> str:
    """Escape text, and keep its line breaks and the indents of its lists."""
    return escape(text, quote=False).replace("\n", "<br>").replace("    ", "\xa0" * 4)


def _render_part(spans: list[Span]) -> tuple[Part, float]:
    plain = "".join(s.style.mention.id if s.style.mention else as_plain_text(s) for s in spans)
    html = ""
    blocks = [list(group) for _, group in groupby(spans, _block_of)]
    for block in blocks:
        style = block[0].style
        if style.fence is not None:
            language = f' class="language-{escape(style.fence)}"' if style.fence else ""
            code = escape("".join(span.text for span in block), quote=False)
            html += f"<pre><code{language}>{code}</code></pre>"
            continue
        # A quote and a code block have margins of their own, so the gaps beside them are left out.
        block[0] = block[0]._replace(text=block[0].text.lstrip("\n"))
        block[-1] = block[-1]._replace(text=block[-1].text.rstrip("\n"))
        text = "".join(map(_inline, block))
        html += f"<blockquote>{text}</blockquote>" if style.quote else text
    # The size is that of JSON with escapes, which is the form that gets encrypted.
    fullness = len(json.dumps([plain, html])) / _MAX_BYTES
    return Part(plain, None if html == plain else html, mentions_in(spans)), fullness


def _block_of(span: Span) -> tuple[bool, str | None]:
    return span.style.quote, span.style.fence


def _inline(span: Span) -> str:
    style = span.style
    if style.mention:
        return f'<a href="{link_to(style.mention.id)}">{escape(style.mention.id)}</a>'
    if style.url and _LINK_TO_USER.match(style.url):  # As a link, it would look like a mention.
        return as_html(as_plain_text(span))
    html = as_html(span.text) if not style.code else escape(span.text, quote=False)
    tags = {"code": style.code, "strong": style.bold, "em": style.italic, "del": style.strike}
    for tag in (tag for tag, is_on in tags.items() if is_on):
        html = f"<{tag}>{html}</{tag}>"
    return f'<a href="{escape(style.url)}">{html}</a>' if style.url else html
