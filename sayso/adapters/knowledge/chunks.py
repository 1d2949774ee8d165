"""A document's text, cut into passages that each know the headings above them."""

import re
from collections.abc import Iterator

PASSAGE_BYTES = 1200  # Not characters: one of Chinese says about as much as three of English.
MAX_SECTIONS = 20_000  # The rest is cut by size alone, or a file could make millions of passages.
_BREAKS = ("\n\n", "\n", ". ", "。", "！", "？", " ")  # The best first.
_MARKS = re.compile(
    r"^(?:(?P<fence>```|~~~)"
    r"|(?P<level>#{1,6}) (?P<heading>.{1,200})$"
    r"|\[(?P<place>(?:Page|Slide|Sheet:) .{1,60})\]$)",  # As `documents` writes them.
    re.MULTILINE,
)
# Files whose text is Markdown. Elsewhere, # may begin a comment.
_MARKDOWN = tuple(".md .markdown .mdx .html .htm .doc .docx .odt .rtf .epub".split())


def passages(name: str, text: str) -> Iterator[tuple[str, str]]:
    """Each one's section, and its text."""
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
    above: dict[int, str] = {}
    start = body = 0
    in_code = False
    for number, mark in enumerate(_MARKS.finditer(text)):
        if number == MAX_SECTIONS:
            above = {}
            break
        in_code ^= markdown and bool(mark["fence"])
        if mark["place"] or (mark["heading"] and markdown and not in_code):
            level = len(mark["level"] or "")
            # A heading with only a lower one under it stays with that.
            if text[body : mark.start()].strip() or level <= max(above, default=0):
                yield " › ".join(above.values()), text[start : mark.start()]
                start = mark.start()
            above = {depth: title for depth, title in above.items() if depth < level}
            above[level], body = (mark["place"] or mark["heading"]).strip("# "), mark.end()
    yield " › ".join(above.values()), text[start:]
