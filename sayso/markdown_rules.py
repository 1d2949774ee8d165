"""Sayso's Markdown dialect: changes to CommonMark that keep the meaning of a model's text.

Formulas, paths and code outside backticks are shown as they were written. Both the chats and the
console use this markdown-it plug-in.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby, pairwise
from unicodedata import category, east_asian_width

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token

_MAX_COLUMNS = 100
_MAX_FORMULA_LINES = 60
_MAX_PATH = 260
_MAX_QUOTE_LINES = 60  # How far into a quote to look for a comparison.

_FORMULA = re.compile(
    r"""
      \$\$ (?![),$]) (?:\\.|[^\\$`]){1,2000} \$\$
      # Prices and variables are no formula: $5 to $10, $HOME/$USER.
    | \$ (?![\s),]) (?:\\.|[^\\$`\n]){1,500} (?<![\s(]) \$ (?![A-Za-z0-9])
    | \$\  (?=[^$\n]{0,500}\\) (?:\\.|[^\\$`\n]){1,500} \ \$ (?![A-Za-z0-9])
    | \\\( (?:\\[^()]|[^\\`]){1,2000} \\\)
      # Without an operator, these are only escaped brackets: \[1\].
    | \\\[ (?=(?:\\[^][]|[^\\`]){0,2000}? (?:[=^_*+<>{\n]|\\[A-Za-z,;]))
           (?:\\[^][]|[^\\`]){1,2000} \\\]
    | \\begin\{(?P<name>[\w*]{1,30})\} (?:(?!\\begin\{(?P=name)\})[^`]){1,2000}? \\end\{(?P=name)\}
    """,
    re.VERBOSE | re.DOTALL,
)
_PROSE = re.compile(r"[\s(]\*\*[^\s*]|[^\s*]\*\*[\s$]|\]\(http")  # Bold text, or a link.
_DISPLAY = re.compile(r"\$\$(?![),$])|\\\[|\\begin\{([\w*]+)\}")
# A backslash that escapes nothing. The backslashes near it are then not meant as escapes either.
_PLAIN_BACKSLASH = re.compile(r"(?<!\\)(?:\\\\)*\\\.?[^\W_]|\b[A-Z]:\\\*\.")
_DRIVE = re.compile(r"\b[A-Za-z]:\\[^\W_][^`\n]*\Z")
_WORD_END = re.compile(rf"[^\s`]{{0,{_MAX_PATH}}}")
_CALL_BY_INDEX = re.compile(r"(?<=[\w)\]])\[[^][\n]{0,80}\]\((?!<?(?:https?|mailto):)", re.ASCII)
# A comparison, as in `>= 18` or `>$50`, or Python's prompt.
_NO_QUOTE = re.compile(r">+=|>[-+−±~$€£¥.]?\d|>>> \S")
_CRON = re.compile(r"\* (?=[\d /,-]*\*)(?:[\d*][\d*/,-]* ){3}[\d*]")

# Names such as __init__, and patterns such as **/build/**.
_LITERAL_MARKERS = re.compile(r"__[A-Za-z]\w{1,60}?__(?!\w)|\*\*/[\w./-]{1,200}/\*\*", re.ASCII)
# Stars between a base and an exponent, as in 长**2 or 长**n.
_POWER = re.compile(r"(?<=[^\W_]|[)\]}）])\*\*(?:[-(（]?\d|[A-Za-z](?![A-Za-z]))")
_POWER_REACH = 2000  # How far to look for the stars that pair with those of a possible power.
_BEFORE_OPENING = "([\"'*_~>|:-"


def plugin(markdown: MarkdownIt) -> None:
    markdown.enable(["table", "strikethrough"])
    # Link definitions stay text. A parsed `[1]: source` would vanish unless a link referred to it.
    markdown.disable("reference")
    markdown.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    markdown.block.ruler.before("table", "formula", _display_formula, {"alt": ["paragraph"]})
    markdown.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "blockquote", "list"]})
    markdown.block.ruler.before("hr", "cron", _cron_line)
    markdown.block.ruler.before("lheading", "running_formula", _running_formula)
    markdown.inline.ruler.before("escape", "literal", _literal)
    markdown.inline.ruler.at("emphasis", _emphasis)
    markdown.core.ruler.after("block", "list_markers", _list_markers)


def _literal(state: StateInline, silent: bool) -> bool:
    """Take a formula, a backslash of a path, or the `[0](` of `handlers[0](event)` as text."""
    source, start = state.src, state.pos
    if source[start] not in "$\\[":
        return False
    formula = _FORMULA.match(source, start, state.posMax)
    if formula and not _PROSE.search(formula[0]):
        end = formula.end()
    elif source[start] == "\\" and _is_in_path(source, start):
        end = start + 1
    elif call := _CALL_BY_INDEX.match(source, start, state.posMax):
        end = call.end()
    else:
        return False
    if not silent:
        state.pending += source[start:end]
    state.pos = end
    return True


def _is_in_path(source: str, position: int) -> bool:
    earliest = max(position - _MAX_PATH, 0)
    start = max(earliest, *(source.rfind(stop, earliest, position) + 1 for stop in " \n`"))
    word = _WORD_END.match(source, position)
    assert word
    in_word = _PLAIN_BACKSLASH.search(source, start, word.end())
    if source.startswith(":\\\n", position - 1):  # A bare drive at the end of a line.
        return True
    return bool(in_word or _DRIVE.search(source, earliest, position))  # A path may hold spaces.


def _display_formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Make a formula of several lines a code block, so that a line `- b` starts no list."""
    first = getLine(state, start)
    if state.is_code_block(start) or not (opening := _DISPLAY.match(first)):
        return False
    closing = {"$$": "$$", "\\[": "\\]"}.get(opening[0]) or f"\\end{{{opening[1]}}}"
    if closing in first[opening.end() :] or (opening[0] == "\\[" and "]" in first):
        return False
    for number, line in _following_lines(state, start, end):
        if line.rstrip(" .,").endswith(closing):
            if not silent:
                code = state.getLines(start, number + 1, state.sCount[start], False)
                state.push("code_block", "code", 0).content = f"{code}\n"
                state.line = number + 1
            return True
    return False


def _running_formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keep a formula that opens at the end of a line of prose within that paragraph."""
    first = getLine(state, start).rstrip()
    closing = {"$$": "$$", "\\[": "\\]"}.get(first[-2:])
    if closing is None or closing in first[:-2]:
        return False
    for number, line in _following_lines(state, start, end):
        if closing in line:
            state.push("paragraph_open", "p", 1)
            inline = state.push("inline", "", 0)
            inline.content = state.getLines(start, number + 1, state.blkIndent, False).strip()
            inline.children = []
            state.push("paragraph_close", "p", -1)
            state.line = number + 1
            return True
    return False


def _following_lines(state: StateBlock, start: int, end: int) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that may continue a formula from line `start`."""
    for number in range(start + 1, min(end, start + _MAX_FORMULA_LINES)):
        line = getLine(state, number)
        if not line or "`" in line or state.sCount[number] < state.blkIndent:
            return
        yield number, line


def _cron_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Make a cron expression such as `* * * * *` a code block, not a rule or five lists."""
    if not _CRON.match(line := getLine(state, start)):
        return False
    state.push("code_block", "code", 0).content = f"{line}\n"
    state.line = start + 1
    return True


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a block quote, and end it before a line whose `>` is part of the text."""
    if not state.src.startswith(">", state.bMarks[start] + state.tShift[start]):
        return False
    for number in range(start, start + 1 if silent else min(end, start + _MAX_QUOTE_LINES)):
        if state.isEmpty(number):
            break
        if _NO_QUOTE.match(state.src, state.bMarks[number] + state.tShift[number]):
            end = number
            break
    return start < end and rules_block.blockquote(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a table, keeping a row's surplus cells in its last column. GFM would drop them."""
    first = len(state.tokens)
    if getLine(state, start + 1).count("|") > _MAX_COLUMNS:
        return False
    if not rules_block.table(state, start, end, silent):
        return False
    cells: list[str] = []
    for index, token in enumerate(state.tokens[first:], first):
        if token.type == "tr_open" and token.map:
            cells = escapedSplit(getLine(state, token.map[0]).strip().removeprefix("|"))
        elif token.type == "inline":
            del cells[:1]
        elif token.type == "tr_close" and any(cells):
            state.tokens[index - 2].content += " |" + "|".join(cells).rstrip("| ")
    return True


def _list_markers(state: StateCore) -> None:
    """Keep the numbers and signs of list items where they carry meaning."""
    tokens = state.tokens
    open_lists: list[list[int]] = []  # The positions of each open list's items.
    groups: list[list[int]] = []
    for index, token in enumerate(tokens):
        if token.type in ("ordered_list_open", "bullet_list_open"):
            # A change of bullet starts a new list, which a reader takes for the same one.
            continues = (
                token.tag == "ul" and index and tokens[index - 1].type == "bullet_list_close"
            )
            open_lists.append(groups.pop() if continues else [])
        elif token.type == "list_item_open":
            open_lists[-1].append(index)
        elif token.type in ("ordered_list_close", "bullet_list_close"):
            groups.append(open_lists.pop())
    for items in groups:
        if not tokens[items[0]].info:
            _keep_signs(tokens, items)
    items_of = {items[0] - 1: [tokens[index] for index in items] for items in groups}
    for series in _numbered_series(tokens):
        _renumber([(tokens[index], items_of[index]) for index in series])


def _numbered_series(tokens: list[Token]) -> list[list[int]]:
    """Return the positions of numbered lists, grouped where only code or bullets separate them."""
    found: list[list[int]] = []
    current: dict[int, list[int]] = {}  # By level of nesting.
    for index, token in enumerate(tokens):
        if token.type == "ordered_list_open":
            series = current.get(token.level)
            if not series or tokens[series[0]].markup != token.markup:
                found.append(series := [])
            series.append(index)
            current[token.level] = series
        elif token.tag not in ("ol", "ul", "code"):
            current = {level: kept for level, kept in current.items() if level < token.level}
    return found


def _renumber(lists: list[tuple[Token, list[Token]]]) -> None:
    """Renumber `1. 1. 1.` as 1, 2, 3. Other numbers stay, as they may be years, days or ranks.

    `lists` holds the opening token and the items of each list in a series.
    """
    for all_ones, group in groupby(lists, lambda pair: all(item.info == "1" for item in pair[1])):
        numbers = count(1)
        for opening, items in group:
            if all_ones:
                for item in items:
                    item.info = str(next(numbers))
                if items[0].info != "1":
                    opening.attrSet("start", int(items[0].info))
            for earlier, item in pairwise(items):
                if int(item.info) != int(earlier.info) + 1:
                    item.attrSet("value", int(item.info))


def _keep_signs(tokens: list[Token], items: list[int]) -> None:
    """Keep `+` and `-` bullets as text where they may mark a sum, a diff, or pros and cons.

    That is the case for a list that mixes the two, and for a single item that starts with `+`.
    """
    bullets = [tokens[index].markup for index in items]
    if bullets == ["+"] or set(bullets) == {"+", "-"}:
        for index, sign in zip(items, bullets, strict=True):
            if tokens[index + 1].type == "paragraph_open":
                tokens[index + 2].content = f"{sign} {tokens[index + 2].content}"


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Decide which stars and underscores are emphasis, in place of markdown-it's own rule.

    CommonMark alone shows `2*3*4` as 234 and `__init__.py` as init.py. If a marker could be either
    text or emphasis, it stays, since that loses nothing.

    CommonMark also leaves the stars in `**注意。**请看`, which is meant to be bold.
    """
    start, first = state.pos, len(state.delimiters)
    if silent or state.src[start] not in "*_":
        return False
    if literal := _LITERAL_MARKERS.match(state.src, start, state.posMax):
        state.pending += literal[0]
        state.pos = literal.end()
        return True
    emphasis.tokenize(state, silent)
    markers = state.src[start : state.pos]
    before = state.src[start - 1] if start else " "
    following = state.src[state.pos : min(state.pos + 2, state.posMax)] or " "
    after = following[0]
    for delimiter in state.delimiters[first:]:
        if not markers.startswith("**"):
            delimiter.open = delimiter.open and _may_open(before, following)
            delimiter.close = (
                delimiter.close and before not in "/\\(" and not _starts_operand(after)
            )
        elif _is_wide(before) or _is_wide(after):  # These scripts use no spaces.
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
            if _POWER.match(state.src, start):
                delimiter.open, delimiter.close = _bold_beside_power(state.src, start)
        elif before in "/\\" and after in "/\\.":
            delimiter.open = delimiter.close = False
        else:
            delimiter.open = delimiter.open and not (_is_operand(before) or before in ")]}")
            delimiter.close = delimiter.close and not (_is_operand(before) and after.isdigit())
    return True


def _may_open(before: str, following: str) -> bool:
    """Return False for a marker that cannot open emphasis, as in `a*b`, `*.py` or `COUNT(*)`."""
    after = following[0]
    if after in ")]},;\\" or (after == "." and following != "..") or before == after:
        return False
    is_punctuation = not before.isascii() and category(before).startswith("P")
    return before.isspace() or before in _BEFORE_OPENING or is_punctuation


def _bold_beside_power(source: str, position: int) -> tuple[bool, bool]:
    """Return whether stars that could be a power may open bold text, and may close it.

    They need a partner that is not a power: `共**2**个` is bold, and `长**2+宽**2` is not.
    """
    rest = source[position + 2 : position + _POWER_REACH].partition("\n")[0]
    partner = rest.find("**")
    opens = partner > 0 and not _POWER.match(rest, partner)
    if opens and (rest[partner - 1].isspace() or rest[partner - 1] in "，。、；："):
        opens = rest.count("**") % 2 == 1  # Otherwise the partner opens bold text of its own.
    earlier = source.rfind("**", max(position - _POWER_REACH, 0), position)
    return opens, earlier >= 0 and not _POWER.match(source, earlier)


def _is_operand(character: str) -> bool:
    return character.isdigit() or character.islower() or character.isupper()


def _starts_operand(character: str) -> bool:
    return _is_operand(character) or character == "("


def _is_wide(character: str) -> bool:
    return east_asian_width(character) in "WF"
