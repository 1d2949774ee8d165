"""Changes to CommonMark that keep the meaning of a model's text, for the chats and the console.

Formulas, paths and code that stand outside backticks are shown as they were written.
"""

import re
from collections.abc import Iterator
from itertools import count, groupby, pairwise

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from sayso import emphasis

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
# A backslash that escapes nothing, so its writer did not mean the ones around it as escapes.
_PLAIN_BACKSLASH = re.compile(r"(?<!\\)(?:\\\\)*\\\.?[^\W_]|\b[A-Z]:\\\*\.")
_DRIVE = re.compile(r"\b[A-Za-z]:\\[^\W_][^`\n]*\Z")
_WORD_END = re.compile(rf"[^\s`]{{0,{_MAX_PATH}}}")
_CALL_BY_INDEX = re.compile(r"(?<=[\w)\]])\[[^][\n]{0,80}\]\((?!<?(?:https?|mailto):)", re.ASCII)
# A comparison, as in `>= 18` or `>$50`, or Python's prompt.
_NO_QUOTE = re.compile(r">+=|>[-+−±~$€£¥.]?\d|>>> \S")
_CRON = re.compile(r"\* (?=[\d /,-]*\*)(?:[\d*][\d*/,-]* ){3}[\d*]")


def plugin(markdown: MarkdownIt) -> None:
    markdown.enable(["table", "strikethrough"])
    # Definitions stay text: a parsed `[1]: source` vanishes unless something refers to it.
    markdown.disable("reference")
    markdown.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    markdown.block.ruler.before("table", "formula", _display_formula, {"alt": ["paragraph"]})
    markdown.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "blockquote", "list"]})
    markdown.block.ruler.before("hr", "cron", _cron_line)
    markdown.block.ruler.before("lheading", "running_formula", _running_formula)
    markdown.inline.ruler.before("escape", "literal", _literal)
    markdown.inline.ruler.at("emphasis", emphasis.rule)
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
    """A formula of several lines is a code block, or its `- b` would start a list."""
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
    """A formula that opens at the end of a line of prose keeps its lines in that paragraph."""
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
    """The lines that may belong to a formula which opens on line `start`, with their numbers."""
    for number in range(start + 1, min(end, start + _MAX_FORMULA_LINES)):
        line = getLine(state, number)
        if not line or "`" in line or state.sCount[number] < state.blkIndent:
            return
        yield number, line


def _cron_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """`* * * * *` is neither a rule nor five lists."""
    if not _CRON.match(line := getLine(state, start)):
        return False
    state.push("code_block", "code", 0).content = f"{line}\n"
    state.line = start + 1
    return True


def _quote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A block quote, which ends before a line whose `>` is part of the text."""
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
    """A table whose last column keeps the surplus cells of a row, which GFM would drop."""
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
    tokens = state.tokens
    open_lists: list[list[int]] = []  # The positions of each one's items.
    groups: list[list[int]] = []
    for index, token in enumerate(tokens):
        if token.type in ("ordered_list_open", "bullet_list_open"):
            # A change of bullet starts a new list, which a reader takes for the same one.
            goes_on = token.tag == "ul" and index and tokens[index - 1].type == "bullet_list_close"
            open_lists.append(groups.pop() if goes_on else [])
        elif token.type == "list_item_open":
            open_lists[-1].append(index)
        elif token.type in ("ordered_list_close", "bullet_list_close"):
            groups.append(open_lists.pop())
    for items in groups:
        if not tokens[items[0]].info:
            _keep_signs(tokens, items)
    items_of = {items[0] - 1: [tokens[index] for index in items] for items in groups}
    for series in _series(tokens):
        _number([(tokens[index], items_of[index]) for index in series])


def _series(tokens: list[Token]) -> list[list[int]]:
    """The positions of the numbered lists, grouped where only code or bullets separate them."""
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
            current = {level: one for level, one in current.items() if level < token.level}
    return found


def _number(lists: list[tuple[Token, list[Token]]]) -> None:
    """Count `1. 1. 1.` up. Any other numbers stay as written: they may be years, days or ranks.

    `lists` holds the opening token and the items of each list in a series.
    """
    for all_ones, run in groupby(lists, lambda one: all(item.info == "1" for item in one[1])):
        numbers = count(1)
        for opening, items in run:
            if all_ones:
                for item in items:
                    item.info = str(next(numbers))
                if items[0].info != "1":
                    opening.attrSet("start", int(items[0].info))
            for earlier, item in pairwise(items):
                if int(item.info) != int(earlier.info) + 1:
                    item.attrSet("value", int(item.info))


def _keep_signs(tokens: list[Token], items: list[int]) -> None:
    """Beside `-`, or on a single line, `+` is a sign: of a sum, a diff, or pros and cons."""
    bullets = [tokens[index].markup for index in items]
    if bullets == ["+"] or set(bullets) == {"+", "-"}:
        for index, sign in zip(items, bullets, strict=True):
            if tokens[index + 1].type == "paragraph_open":
                tokens[index + 2].content = f"{sign} {tokens[index + 2].content}"
