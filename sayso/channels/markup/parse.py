"""Markdown as a flat list of styled runs, which can be cut anywhere and still be well formed."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from markdown_it.common.normalize_url import normalizeLink
from markdown_it.token import Token

from sayso.channels.markup.grammar import tokenize
from sayso.channels.markup.measure import width_of

_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike"}
_LANGUAGE = re.compile(r"[A-Za-z0-9_+#.-]{0,32}")
_WEB_ADDRESS = re.compile(r"https?://(?:[\w-]+\.)+[\w-]+(?::[1-9]\d{0,3})?(?:[/?#]\S*)?", re.ASCII)
_MAX_ADDRESS = 2048
_MAX_PADDING = 60  # One huge cell must not widen every row.


class Style(NamedTuple):
    bold: bool = False
    italic: bool = False
    strike: bool = False
    code: bool = False
    url: str = ""
    quote: bool = False
    fence: str | None = None  # In a code block, its language or "".


class Run(NamedTuple):
    text: str
    style: Style = Style()
    gap: bool = False  # The line breaks between two blocks.


def parse(markdown: str) -> list[Run]:
    """Headings become bold text, lists marked lines, and tables code blocks."""
    writer = _Writer()
    tokens = iter(tokenize(markdown))
    for token in tokens:
        writer.read(token, tokens)
    # An answer of just `#` is still an answer.
    return writer.runs or [Run(" ".join(markdown.split()))]


def spelled_out(run: Run) -> str:
    """A run where no style can be shown: with a link's address, and marked if struck out."""
    url = run.style.url
    text = run.text if url in ("", run.text) else f"{run.text} ({url})"
    return f"~~{text}~~" if run.style.strike and text.strip() else text


class _Writer:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.gap = ""
        self.marker = ""  # Of the list items that have opened and shown nothing yet.
        self.list_depth = 0
        self.quote_depth = 0
        self.in_same_quote = False

    def read(self, token: Token, rest: Iterator[Token]) -> None:
        match token.type:
            case "paragraph_open" | "heading_open":
                style = Style(bold=token.type == "heading_open", quote=self.quote_depth > 0)
                self.write(_inline(next(rest), style))
                if token.hidden:  # An item of a tight list.
                    self.gap = "\n"
            case "fence" | "code_block":
                self.write_code(token.content.removesuffix("\n"), token.info.strip())
            case "table_open":
                self.write_code(_table(takewhile(lambda t: t.type != "table_close", rest)))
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

    def write(self, runs: list[Run]) -> None:
        if self.marker:
            runs = [Run(self.marker, Style(quote=self.quote_depth > 0)), *runs]
            self.marker = ""
        if not runs:
            return
        quoted = runs[0].style.quote
        if self.runs:
            self.runs.append(Run(self.gap, Style(quote=quoted and self.in_same_quote), gap=True))
        self.runs += runs
        self.gap = "\n\n"
        self.in_same_quote = quoted

    def write_text(self, text: str) -> None:
        self.write([Run(text, Style(quote=self.quote_depth > 0))])

    def write_marker(self) -> None:
        if self.marker:
            self.marker = self.marker.rstrip()
            self.write([])
            self.gap = "\n"

    def write_code(self, code: str, info: str = "") -> None:
        """Code stands alone, outside any quote or item: not every platform can nest it."""
        if not _LANGUAGE.fullmatch(info):
            self.write_text(info)
            first_word = info.split()[0]
            info = first_word if _LANGUAGE.fullmatch(first_word) else ""
        self.write_marker()
        if code:
            self.write([Run(code, Style(fence=info))])


def _inline(parent: Token, base: Style) -> list[Run]:
    runs: list[Run] = []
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
                link, label_start = token, len(runs)
            case "link_close":
                runs[label_start:] = _link(link, runs[label_start:], style)
            case "image":
                runs += _link(token, _inline(token, style), style)
            case "softbreak" | "hardbreak":
                runs.append(Run("\n", style))
            case "code_inline":
                runs.append(Run(token.content, style._replace(code=True)))
            case _ if token.content:
                runs.append(Run(token.content, style))
    return runs


def _link(token: Token, label: list[Run], style: Style) -> list[Run]:
    """A link if every platform takes the address; otherwise the label, then the address."""
    address = str(token.attrs.get("href") or token.attrs.get("src") or "")
    text = "".join(run.text for run in label)
    if not text.strip():
        label, text = [Run(address, style)] if address else label, address
    url = normalizeLink(address) if len(address) <= _MAX_ADDRESS else ""
    holds_link = any(run.style.url for run in label)
    if len(url) <= _MAX_ADDRESS and _WEB_ADDRESS.fullmatch(url) and not holds_link:
        # One run on one line, or a platform would have to repeat the address for each piece.
        shared = label[0].style if len(label) == 1 else style
        if not shared.strike:
            text = "".join(map(spelled_out, label))
        label = [Run(text.replace("\n", " "), shared._replace(url=url))]
    elif address not in ("", text, f"mailto:{text}"):
        label.append(Run(f" ({address})", style))
    if title := token.attrs.get("title"):
        label.append(Run(f" ({title})", style))
    return label


def _table(tokens: Iterator[Token]) -> str:
    rows: list[list[str]] = []
    alignments = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "th_open":
            alignments.append(str(token.attrs.get("style", "")).removeprefix("text-align:"))
        elif token.type == "inline":
            rows[-1].append("".join(map(spelled_out, _inline(token, Style()))))
    widths = [min(max(map(width_of, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    lines = [" | ".join(map(_pad, row, widths, alignments)).rstrip() for row in rows]
    lines.insert(1, "-+-".join("-" * width for width in widths))
    return "\n".join(lines)


def _pad(cell: str, width: int, alignment: str) -> str:
    spare = width - width_of(cell)
    before = {"right": spare, "center": spare // 2}.get(alignment, 0)
    return " " * before + cell + " " * (spare - before)
