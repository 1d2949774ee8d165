"""Renders Markdown in Discord's own dialect, escaping whatever was literal in the source."""

import re
from collections.abc import Sequence

from sayso.channels.markup import Part
from sayso.channels.markup.layout import utf16_length
from sayso.channels.markup.parse import URL, Span, Style, mentions_in, parse
from sayso.channels.markup.split import split
from sayso.runtime.core.values import Mention

ROLE = "role:"  # Tells a role's id from a user's, as both are numbers.
_MAX_UNITS = 2000
_ZERO_WIDTH = "\N{ZERO WIDTH SPACE}"
_SPECIAL = re.compile(
    rf"(?P<url>{URL.pattern})"
    r"|(?P<snake>(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))"
    r"|[\\*_~`|\[\]]"
    r"|<(?=[@#:/]|[\w+.-]+:)"  # Mentions, timestamps, custom emoji and autolinks.
    r"|:(?<!\w:)(?=[\w+-]+:)"  # Emoji by name.
)
_MAY_BE_SPECIAL = re.compile(r"[\\*_~`|\[\]<:]")  # A much faster first check.
_LINE_MARKER = re.compile(r"(?=>|(?:#{1,3}|-#?)(?: |$))|\d+(?=[.)](?: |$))")
_PING = re.compile(r"@(?=everyone|here)|(?<=<)@")
_URL_END = re.compile(r"""[.,:;"')]*(?:\s|$)""")
_CLOSING_UNDERSCORE = re.compile(r"_(?![A-Za-z0-9])")


def render(markdown: str, mentions: Sequence[Mention] = ()) -> list[Part]:
    return split(parse(markdown, mentions), _render_part, _MAX_UNITS)


def _render_part(spans: list[Span]) -> tuple[Part, float]:
    # Discord would pair the underscore of a snake_case word with one in the code that follows.
    code = (span.text for span in spans if span.style.code or span.style.fence is not None)
    keep_snake_case = not any(map(_CLOSING_UNDERSCORE.search, code))
    content = ""
    for text, style, _ in spans:
        if style.fence is not None:
            content += code_block(text, style.fence)
            continue
        if mention := style.mention:
            content += f"<@{'&' * mention.is_group}{mention.id.removeprefix(ROLE)}>"
            continue
        for number, line in enumerate(text.split("\n")):
            if number:
                content += "\n"
            if style.quote and content[-1:] in ("", "\n"):
                content += "> "
            marked = _style_line(line, style, keep_snake_case)
            if content.endswith(("*", "~", "`")) and marked.startswith(content[-1]):
                content += _ZERO_WIDTH  # Otherwise the two markers would be read as one.
            content += marked
    return Part(content, content, mentions_in(spans)), utf16_length(content) / _MAX_UNITS


def code_block(code: str, language: str) -> str:
    # Any three backticks end a block, whatever its fence, and nothing escapes them.
    code = re.sub("`{3,}", lambda ticks: _ZERO_WIDTH.join(ticks[0]), code)
    return f"```{language}\n{code}\n```"


def _style_line(line: str, style: Style, keep_snake_case: bool) -> str:
    """Mark up one line of a span. Markers must touch the text, so outer spaces stay outside."""
    text = line.strip()
    if not text:
        return line
    before, _, after = line.partition(text)
    if style.code:
        # Code gets no emphasis, since an asterisk in the code would close it.
        marked = _code_span(text)
    else:
        marker = "~~" * style.strike + "**" * style.bold + "*" * style.italic
        marked = marker + _escape(text, keep_snake_case) + marker[::-1]
    if style.url:
        url = _PING.sub("%40", style.url).replace("(", "%28").replace(")", "%29")
        if text == style.url:
            marked = f"<{url}>"
        elif "://" in text:  # Discord does not mask a link whose label looks like an address.
            marked = f"{marked} (<{url}>)"
        else:
            marked = f"[{marked}]({url})"
    return before + marked + after


def _code_span(code: str) -> str:
    if "`" not in code:
        return f"`{code}`"
    return "`` " + re.sub("`(?=`)", f"`{_ZERO_WIDTH}", code) + " ``"


def _escape(text: str, keep_snake_case: bool) -> str:
    def escape(found: re.Match[str]) -> str:
        if url := found["url"]:
            url = _PING.sub("%40", url)
            # A bare URL extends to the next space, and would swallow an escape.
            return url if _URL_END.match(text, found.end()) else f"<{url}>"
        return found[0] if found["snake"] and keep_snake_case else f"\\{found[0]}"

    escaped = _SPECIAL.sub(escape, text) if _MAY_BE_SPECIAL.search(text) else text
    if marker := _LINE_MARKER.match(escaped):
        escaped = f"{marker[0]}\\{escaped[marker.end() :]}"
    return _PING.sub(f"@{_ZERO_WIDTH}", escaped) if "@" in escaped else escaped
