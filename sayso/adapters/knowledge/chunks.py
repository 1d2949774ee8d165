"""Splits a document's text into passages, each labelled with the headings above it."""

import re
from collections.abc import Iterator

# In bytes, because a Chinese character takes three and says about as much as three in English.
PASSAGE_BYTES = 1200
# Text after this many is split by size alone, or one file could make millions of passages.
MAX_SECTIONS = 20_000
_BREAKS = ("\n\n", "\n", ". ", "。", "！", "？", " ")  # Where to split, in order of preference.
_MARKS = re.compile(
    r"^(?:(?P<fence>```|~~~)"
    r"|(?P<level>#{1,6}) (?P<heading>.{1,200})$"
    r"|\[(?P<place>(?:Page|Slide|Sheet:) .{1,60})\]$)",  # The markers that `documents` writes.
    re.MULTILINE,
)
# The files whose text is Markdown. In other files, # may begin a comment.
_MARKDOWN = tuple(".md .markdown .mdx .html .htm .doc .docx .odt .rtf .epub".split())


def passages(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield the section heading and the text of each passage."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    for section, body in _sections(text, markdown=name.lower().endswith(_MARKDOWN)):
        start = 0
        while window := body[start : start + PASSAGE_BYTES]:
            piece = window.encode()[:PASSAGE_BYTES].decode(errors="ignore")
            if start + len(piece) < len(body):
                ends = (piece.rfind(mark, len(piece) // 2) for mark in _BREAKS)
                piece = piece[: next((end + 1 for end in ends if end > 0), None)]
            start += len(piece)
            if piece := piece.strip():
                yield section, piece


def _sections(text: str, *, markdown: bool) -> Iterator[tuple[str, str]]:
    headings: dict[int, str] = {}
    start = body_start = 0
    in_code = False
    for number, mark in enumerate(_MARKS.finditer(text)):
        if number == MAX_SECTIONS:
            headings = {}
            break
        in_code ^= markdown and bool(mark["fence"])
        if mark["place"] or (mark["heading"] and markdown and not in_code):
            level = len(mark["level"] or "")
            # If a subheading follows a heading directly, both go into one section.
            if text[body_start : mark.start()].strip() or level <= max(headings, default=0):
                yield " › ".join(headings.values()), text[start : mark.start()]
                start = mark.start()
            headings = {depth: title for depth, title in headings.items() if depth < level}
            headings[level], body_start = (mark["place"] or mark["heading"]).strip("# "), mark.end()
    yield " › ".join(headings.values()), text[start:]
