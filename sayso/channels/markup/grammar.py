"""The Markdown dialect: markdown-it, adjusted so that it drops no text and its work is bounded."""

import re

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from sayso import dialect
from sayso.runtime.core.values import well_formed

# A bare address, without the punctuation that may follow it in a sentence.
_URL_BODY = r"[\w#$%&+,./:;=?@!~'-]"
URL = re.compile(rf"https?://(?:{_URL_BODY}|\({_URL_BODY}*\))*(?:[^\W_]|[/=-]|\({_URL_BODY}*\))")

_MAX_DEPTH = 16  # Short of markdown-it's own limit of 20, at which it discards the rest.
# A megabyte of brackets takes markdown-it a minute. Real answers stay far below these budgets.
_MAX_CHARACTERS = 250_000
_BLOCK_STEPS = 40_000
_INLINE_STEPS = 40_000


def tokenize(markdown: str) -> list[Token]:
    return _MARKDOWN.parse(well_formed(markdown), {"block_steps": 0, "inline_steps": 0})


def _bound_blocks(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Once the budget is spent, end the open block and show the rest verbatim."""
    state.env["block_steps"] += 1
    steps = state.env["block_steps"] + len(state.tokens)
    if steps < _BLOCK_STEPS and state.eMarks[start] < _MAX_CHARACTERS:
        return False
    if not silent:
        state.push("code_block", "code", 0).content = state.getLines(start, end, 0, True)
        state.line = end
    return True


def _bound_depth(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level >= _MAX_DEPTH and rules_block.paragraph(state, start, end, silent)


def _bound_inline(state: StateInline, silent: bool) -> bool:
    state.env["inline_steps"] += 1
    return state.env["inline_steps"] > _INLINE_STEPS and _take_text(state, state.posMax, silent)


def _bare_url(state: StateInline, silent: bool) -> bool:
    """Keep the underscores and tildes of an address from being read as emphasis."""
    if not state.src.startswith("://", state.pos):
        return False
    scheme = state.src.rfind("http", max(state.pos - len("https"), 0), state.pos)
    url = URL.match(state.src, scheme, state.posMax) if scheme >= 0 else None
    return url is not None and _take_text(state, url.end(), silent)


def _web_autolink(state: StateInline, silent: bool) -> bool:
    """`<pat@example.com>` and `<std::vector>` keep their brackets."""
    is_web = state.src.startswith(("<http://", "<https://"), state.pos)
    return is_web and rules_inline.autolink(state, silent)


def _take_text(state: StateInline, end: int, silent: bool) -> bool:
    if not silent:
        state.push("text", "", 0).content = state.src[state.pos : end]
    state.pos = end
    return True


class _Markdown(MarkdownIt):
    """Hands addresses over as typed, since one that cannot be a link is shown as text."""

    def validateLink(self, url: str) -> bool:
        return True

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_MARKDOWN = _Markdown("commonmark", {"html": False}).use(dialect.plugin)
_MARKDOWN.disable(["html_block", "html_inline"])
_MARKDOWN.block.ruler.before(
    "formula", "bound_blocks", _bound_blocks, {"alt": ["paragraph", "blockquote", "list"]}
)
_MARKDOWN.block.ruler.after("fence", "bound_depth", _bound_depth)
_MARKDOWN.inline.ruler.before("text", "bound_inline", _bound_inline)
_MARKDOWN.inline.ruler.after("text", "bare_url", _bare_url)
_MARKDOWN.inline.ruler.at("autolink", _web_autolink)
