"""Which stars and underscores are emphasis, and which are part of the text.

CommonMark alone shows `2*3*4` as 234 and `__init__.py` as init.py, and leaves the stars in
`**注意。**请看`. Where a sign could be either, it stays, since that loses nothing.
"""

import re
from unicodedata import category, east_asian_width

from markdown_it.rules_inline import StateInline, emphasis

# Names such as __init__, and patterns such as **/build/**.
_LITERAL = re.compile(r"__[A-Za-z]\w{1,60}?__(?!\w)|\*\*/[\w./-]{1,200}/\*\*", re.ASCII)
# Stars between a base and an exponent, as in 长**2 or 长**n.
_POWER = re.compile(r"(?<=[^\W_]|[)\]}）])\*\*(?:[-(（]?\d|[A-Za-z](?![A-Za-z]))")
_REACH = 2000  # How far to look for the stars that pair with those of a possible power.
_BEFORE_OPENING = "([\"'*_~>|:-"


def rule(state: StateInline, silent: bool) -> bool:
    """Takes the place of markdown-it's `emphasis` rule."""
    start, first = state.pos, len(state.delimiters)
    if silent or state.src[start] not in "*_":
        return False
    if literal := _LITERAL.match(state.src, start, state.posMax):
        state.pending += literal[0]
        state.pos = literal.end()
        return True
    emphasis.tokenize(state, silent)
    run = state.src[start : state.pos]
    before = state.src[start - 1] if start else " "
    following = state.src[state.pos : min(state.pos + 2, state.posMax)] or " "
    after = following[0]
    for sign in state.delimiters[first:]:
        if not run.startswith("**"):
            sign.open = sign.open and _may_open(before, following)
            sign.close = sign.close and before not in "/\\(" and not _starts_operand(after)
        elif _is_wide(before) or _is_wide(after):  # These scripts use no spaces.
            sign.open, sign.close = not after.isspace(), not before.isspace()
            if _POWER.match(state.src, start):
                sign.open, sign.close = _bold_beside_power(state.src, start)
        elif before in "/\\" and after in "/\\.":
            sign.open = sign.close = False
        else:
            sign.open = sign.open and not (_is_operand(before) or before in ")]}")
            sign.close = sign.close and not (_is_operand(before) and after.isdigit())
    return True


def _may_open(before: str, following: str) -> bool:
    """Not in `a*b`, `src/*.py`, `COUNT(*)` or `"*"`."""
    after = following[0]
    if after in ")]},;\\" or (after == "." and following != "..") or before == after:
        return False
    is_punctuation = not before.isascii() and category(before).startswith("P")
    return before.isspace() or before in _BEFORE_OPENING or is_punctuation


def _bold_beside_power(source: str, position: int) -> tuple[bool, bool]:
    """Whether stars that could be a power may open bold text, and whether they may close it.

    They need a partner that is no power: `共**2**个` is bold, and `长**2+宽**2` is not.
    """
    rest = source[position + 2 : position + _REACH].partition("\n")[0]
    partner = rest.find("**")
    opens = partner > 0 and not _POWER.match(rest, partner)
    if opens and (rest[partner - 1].isspace() or rest[partner - 1] in "，。、；："):
        opens = rest.count("**") % 2 == 1  # Otherwise the partner opens bold text of its own.
    earlier = source.rfind("**", max(position - _REACH, 0), position)
    return opens, earlier >= 0 and not _POWER.match(source, earlier)


def _is_operand(character: str) -> bool:
    return character.isdigit() or character.islower() or character.isupper()


def _starts_operand(character: str) -> bool:
    return _is_operand(character) or character == "("


def _is_wide(character: str) -> bool:
    return east_asian_width(character) in "WF"
