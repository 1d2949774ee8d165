"""Renders a model's Markdown as HTML that cannot run scripts or load resources."""

import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup, escape

from sayso import markdown_rules
from sayso.runtime.core.i18n import tr

# markdown-it needs a minute for a megabyte of brackets. Real answers stay far below these limits.
MAX_CHARACTERS = 250_000
MAX_STEPS = 60_000
MAX_DEPTH = 18  # Below markdown-it's own limit of 20, at which it discards the rest of the text.

_BARE_URL = re.compile(r"""(https?://[^\s<>"()，。；：！？、（）“”]*[\w/=])""")
_LINK = Markup('<a href="{}" target="_blank" rel="noopener noreferrer">')
_COPY = Markup(
    '<button class="quiet" data-action="copyCode" aria-label="{label}" title="{label}"></button>'
)


class _TooCostly(Exception):
    pass


def blocks(text: str) -> list[str]:
    """Render each top-level block separately, so that a growing answer changes only the last.

    Text that exceeds the limits is shown verbatim instead.
    """
    try:
        if len(text) > MAX_CHARACTERS:
            raise _TooCostly
        tokens = _MARKDOWN.parse(text, {"steps": 0})
    except _TooCostly:
        return [Markup('<p class="verbatim">{}</p>').format(text)]
    rendered, start = [], 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            rendered.append(_MARKDOWN.renderer.render(tokens[start:end], _MARKDOWN.options, {}))
            start = end
    return rendered


def _count_step(state: StateBlock | StateInline, *_: object) -> bool:
    """A parser rule that matches nothing, and raises `_TooCostly` once a limit is exceeded."""
    state.env["steps"] += 1
    too_deep = isinstance(state, StateBlock) and state.level >= MAX_DEPTH
    if too_deep or state.env["steps"] + len(state.tokens) > MAX_STEPS:
        raise _TooCostly
    return False


def _link_open(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    env["in_link"] = True
    return str(_LINK.format(tokens[index].attrs["href"]))


def _link_close(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    env["in_link"] = False
    return "</a>"


def _text(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    text = tokens[index].content
    pieces = [text] if env.get("in_link") else _BARE_URL.split(text)
    return "".join(_link(p, p) if n % 2 else escape(p) for n, p in enumerate(pieces))


def _image(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Render an image as a link, because loading an image could leak data through its URL."""
    label = tr("Image: {name}", name=tokens[index].content or tokens[index].attrs["src"])
    return str(escape(label)) if env.get("in_link") else _link(tokens[index].attrs["src"], label)


def _link(url: object, label: str) -> str:
    return f"{_LINK.format(url)}{escape(label)}</a>"


def _cell(_: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Align a table cell by a class, because the content security policy forbids `style`."""
    token = tokens[index]
    side = str(token.attrs.get("style", "left")).removeprefix("text-align:")
    return f'<{token.tag} class="align-{side}">'


def _code(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    """Render a code block with a copy button, which has no text that a selection would get."""
    block = getattr(RendererHTML, tokens[index].type)(renderer, tokens, index, options, env)
    return f'<div class="code">{_COPY.format(label=tr("Copy the code"))}{block}</div>'


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_MARKDOWN = _Markdown("commonmark", {"html": False, "breaks": True}).use(markdown_rules.plugin)
_MARKDOWN.block.ruler.before(
    "formula", "spend", _count_step, {"alt": ["paragraph", "blockquote", "list"]}
)
_MARKDOWN.inline.ruler.before("text", "spend", _count_step)
_MARKDOWN.add_render_rule("link_open", _link_open)
_MARKDOWN.add_render_rule("link_close", _link_close)
_MARKDOWN.add_render_rule("text", _text)
_MARKDOWN.add_render_rule("image", _image)
_MARKDOWN.add_render_rule("th_open", _cell)
_MARKDOWN.add_render_rule("td_open", _cell)
_MARKDOWN.add_render_rule("fence", _code)
_MARKDOWN.add_render_rule("code_block", _code)
