"""Bold in scripts that use no spaces. CommonMark alone leaves the stars in `**注意。**请看`."""

from unicodedata import east_asian_width

from markdown_it.rules_inline import StateInline, emphasis


def rule(state: StateInline, silent: bool) -> bool:
    """markdown-it's rule, except that beside a wide character only a space stops two stars."""
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    if state.src.startswith("**", start):
        before = state.src[start - 1] if start else " "
        after = state.src[state.pos] if state.pos < state.posMax else " "
        if any(east_asian_width(character) in "WF" for character in (before, after)):
            for star in state.delimiters[start - state.pos :]:
                star.open, star.close = not after.isspace(), not before.isspace()
    return True
