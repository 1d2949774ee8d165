"""Parses Markdown into a flat list of styled spans, which stays well formed wherever it is cut.

The tokenizer is markdown-it, set up so that it drops no text and its work is limited.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.common.normalize_url import normalizeLink
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from sayso import markdown_rules
from sayso.channels.markup.layout import width_of
from sayso.runtime.core.values import Mention, fix_surrogates

_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike"}
_LANGUAGE = re.compile(r"[A-Za-z0-9_+#.-]{0,32}")
_WEB_URL = re.compile(r"https?://(?:[\w-]+\.)+[\w-]+(?::[1-9]\d{0,3})?(?:[/?#]\S*)?", re.ASCII)
_MAX_URL_LENGTH = 2048
_MAX_PADDING = 60  # One huge cell must not widen every row.

# A bare URL, without the punctuation that may follow it in a sentence.
_URL_BODY = r"[\w#$%&+,./:;=?@!~'-]"
URL = re.compile(rf"https?://(?:{_URL_BODY}|\({_URL_BODY}*\))*(?:[^\W_]|[/=-]|\({_URL_BODY}*\))")

_MAX_DEPTH = 16  # This is below markdown-it's own limit of 20, at which it discards the rest.
# A megabyte of brackets takes markdown-it a minute. Real answers stay far below these budgets.
_MAX_CHARACTERS = 250_000
_BLOCK_STEPS = 40_000
_INLINE_STEPS = 40_000


class Style(NamedTuple):
    bold: bool = False
    italic: bool = False
    strike: bool = False
    code: bool = False
    url: str = ""
    quote: bool = False
    fence: str | None = None  # In a code block, its language or "".
    mention: Mention | None = None


class Span(NamedTuple):
    """A piece of text in one style."""

    text: str
    style: Style = Style()
    gap: bool = False  # The span is the line breaks between two blocks.


def parse(markdown: str, mentions: Sequence[Mention] = ()) -> list[Span]:
    """Parse Markdown. Headings become bold, list items get markers, and tables become code."""
    writer = _SpanWriter()
    tokens = iter(_tokenize(markdown))
    for token in tokens:
        writer.read(token, tokens)
    # An answer of only `#` gives no spans, but must still be shown.
    spans = writer.spans or [Span(" ".join(markdown.split()))]
    return list(_with_mentions(spans, mentions)) if mentions else spans


def mentions_in(spans: list[Span]) -> tuple[Mention, ...]:
    return tuple(dict.fromkeys(span.style.mention for span in spans if span.style.mention))


def _with_mentions(spans: list[Span], mentions: Sequence[Mention]) -> Iterator[Span]:
    """Give each mention a span of its own. Code, quotes, links and longer words stay as text."""
    by_text = {mention.text: mention for mention in mentions}
    texts = "|".join(map(re.escape, sorted(by_text, key=len, reverse=True)))
    pattern = re.compile(rf"{URL.pattern}|(?<![\w/@])(?P<text>{texts})(?![-.]?\w)", re.ASCII)
    for span in spans:
        text, style, position = span.text, span.style, 0
        if not (style.code or style.quote or style.url or style.fence is not None):
            for found in pattern.finditer(text):
                if mention := by_text.get(found["text"]):
                    if found.start() > position:
                        yield Span(text[position : found.start()], style)
                    yield Span(mention.label, Style(mention=mention))
                    position = found.end()
        if position < len(text) or not position:
            yield span._replace(text=text[position:])


def as_plain_text(span: Span) -> str:
    """Return a span's text for a place without styles, adding its URL and strike-out marks."""
    url = span.style.url
    text = span.text if url in ("", span.text) else f"{span.text} ({url})"
    return f"~~{text}~~" if span.style.strike and text.strip() else text


class _SpanWriter:
    """Collects spans from block tokens, and adds list markers and the gaps between blocks."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.gap = ""
        self.marker = ""  # The markers of the list items that have opened but have no content yet.
        self.list_depth = 0
        self.quote_depth = 0
        self.in_same_quote = False

    def read(self, token: Token, rest: Iterator[Token]) -> None:
        match token.type:
            case "paragraph_open" | "heading_open":
                style = Style(bold=token.type == "heading_open", quote=self.quote_depth > 0)
                self.write(_parse_inline(next(rest), style))
                if token.hidden:  # An item of a tight list.
                    self.gap = "\n"
            case "fence" | "code_block":
                self.write_code(token.content.removesuffix("\n"), token.info.strip())
            case "table_open":
                self.write_code(_format_table(takewhile(lambda t: t.type != "table_close", rest)))
            case "hr":
                self.write_text("———")
            case "blockquote_open" | "blockquote_close":
                self.quote_depth += token.nesting
                self.in_same_quote &= self.quote_depth > 0
            case "bullet_list_close" | "ordered_list_close" if not self.list_depth:
                self.gap = "\n\n"
            case "list_item_open":
                self.marker = self.marker or "    " * self.list_depth
                self.marker += f"{token.info}{token.markup} " if token.info else "• "
                self.list_depth += 1
            case "list_item_close":
                self.write_marker()
                self.list_depth -= 1

    def write(self, spans: list[Span]) -> None:
        if self.marker:
            spans = [Span(self.marker, Style(quote=self.quote_depth > 0)), *spans]
            self.marker = ""
        if not spans:
            return
        quoted = spans[0].style.quote
        if self.spans:
            self.spans.append(Span(self.gap, Style(quote=quoted and self.in_same_quote), gap=True))
        self.spans += spans
        self.gap = "\n\n"
        self.in_same_quote = quoted

    def write_text(self, text: str) -> None:
        self.write([Span(text, Style(quote=self.quote_depth > 0))])

    def write_marker(self) -> None:
        if self.marker:
            self.marker = self.marker.rstrip()
            self.write([])
            self.gap = "\n"

    def write_code(self, code: str, info: str = "") -> None:
        """Write a code block outside any quote or list item, as not every platform can nest it."""
        if not _LANGUAGE.fullmatch(info):
            self.write_text(info)
            first_word = info.split()[0]
            info = first_word if _LANGUAGE.fullmatch(first_word) else ""
        self.write_marker()
        if code:
            self.write([Span(code, Style(fence=info))])


def _parse_inline(parent: Token, base: Style) -> list[Span]:
    spans: list[Span] = []
    styles = [base]
    label_start = 0
    link = parent
    for token in parent.children or ():
        style = styles[-1]
        match token.type:
            case "strong_open" | "em_open" | "s_open":
                emphasis = _EMPHASIS[token.tag]
                styles.append(style._replace(**{emphasis: True}))  # type: ignore[arg-type]
            case "strong_close" | "em_close" | "s_close":
                styles.pop()
            case "link_open":
                link, label_start = token, len(spans)
            case "link_close":
                spans[label_start:] = _parse_link(link, spans[label_start:], style)
            case "image":
                spans += _parse_link(token, _parse_inline(token, style), style)
            case "softbreak" | "hardbreak":
                spans.append(Span("\n", style))
            case "code_inline":
                spans.append(Span(token.content, style._replace(code=True)))
            case _ if token.content:
                spans.append(Span(token.content, style))
    return spans


def _parse_link(token: Token, label: list[Span], style: Style) -> list[Span]:
    """Return a link if every platform accepts its URL, or else the label followed by the URL."""
    address = str(token.attrs.get("href") or token.attrs.get("src") or "")
    text = "".join(span.text for span in label)
    if not text.strip():
        label, text = [Span(address, style)] if address else label, address
    url = normalizeLink(address) if len(address) <= _MAX_URL_LENGTH else ""
    holds_link = any(span.style.url for span in label)
    if len(url) <= _MAX_URL_LENGTH and _WEB_URL.fullmatch(url) and not holds_link:
        # Use one span on one line, or a platform would have to repeat the URL for each piece.
        shared = label[0].style if len(label) == 1 else style
        if not shared.strike:
            text = "".join(map(as_plain_text, label))
        label = [Span(text.replace("\n", " "), shared._replace(url=url))]
    elif address not in ("", text, f"mailto:{text}"):
        label.append(Span(f" ({address})", style))
    if title := token.attrs.get("title"):
        label.append(Span(f" ({title})", style))
    return label


def _format_table(tokens: Iterator[Token]) -> str:
    rows: list[list[str]] = []
    alignments = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "th_open":
            alignments.append(str(token.attrs.get("style", "")).removeprefix("text-align:"))
        elif token.type == "inline":
            rows[-1].append("".join(map(as_plain_text, _parse_inline(token, Style()))))
    widths = [min(max(map(width_of, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    lines = [" | ".join(map(_pad, row, widths, alignments)).rstrip() for row in rows]
    lines.insert(1, "-+-".join("-" * width for width in widths))
    return "\n".join(lines)


def _pad(cell: str, width: int, alignment: str) -> str:
    spare = width - width_of(cell)
    before = {"right": spare, "center": spare // 2}.get(alignment, 0)
    return " " * before + cell + " " * (spare - before)


# The tokenizer


def _tokenize(markdown: str) -> list[Token]:
    return _MARKDOWN.parse(fix_surrogates(markdown), {"block_steps": 0, "inline_steps": 0})


def _limit_blocks(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Once the budget of steps is spent, end the open block and show the rest verbatim."""
    state.env["block_steps"] += 1
    steps = state.env["block_steps"] + len(state.tokens)
    if steps < _BLOCK_STEPS and state.eMarks[start] < _MAX_CHARACTERS:
        return False
    if not silent:
        state.push("code_block", "code", 0).content = state.getLines(start, end, 0, True)
        state.line = end
    return True


def _limit_depth(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Treat a block that is nested too deeply as a paragraph."""
    return state.level >= _MAX_DEPTH and rules_block.paragraph(state, start, end, silent)


def _limit_inline(state: StateInline, silent: bool) -> bool:
    """Once the budget of steps is spent, take the rest of the paragraph as text."""
    state.env["inline_steps"] += 1
    return state.env["inline_steps"] > _INLINE_STEPS and _take_text(state, state.posMax, silent)


def _bare_url(state: StateInline, silent: bool) -> bool:
    """Keep the underscores and tildes of a URL from being read as emphasis."""
    if not state.src.startswith("://", state.pos):
        return False
    scheme = state.src.rfind("http", max(state.pos - len("https"), 0), state.pos)
    url = URL.match(state.src, scheme, state.posMax) if scheme >= 0 else None
    return url is not None and _take_text(state, url.end(), silent)


def _web_autolink(state: StateInline, silent: bool) -> bool:
    """Autolink only web URLs, so `<pat@example.com>` and `<std::vector>` keep their brackets."""
    is_web = state.src.startswith(("<http://", "<https://"), state.pos)
    return is_web and rules_inline.autolink(state, silent)


def _take_text(state: StateInline, end: int, silent: bool) -> bool:
    if not silent:
        state.push("text", "", 0).content = state.src[state.pos : end]
    state.pos = end
    return True


class _Markdown(MarkdownIt):
    """Leaves URLs as they were typed, since a URL that cannot be a link is shown as text."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_MARKDOWN = _Markdown("commonmark", {"html": False}).use(markdown_rules.plugin)
_MARKDOWN.disable(["html_block", "html_inline"])
_MARKDOWN.block.ruler.before(
    "formula", "bound_blocks", _limit_blocks, {"alt": ["paragraph", "blockquote", "list"]}
)
_MARKDOWN.block.ruler.after("fence", "bound_depth", _limit_depth)
_MARKDOWN.inline.ruler.before("text", "bound_inline", _limit_inline)
_MARKDOWN.inline.ruler.after("text", "bare_url", _bare_url)
_MARKDOWN.inline.ruler.at("autolink", _web_autolink)
