"""Rendering does not change what a text says, in any chat or on the console's page."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso.channels.markup import discord, slack, telegram
from sayso.runtime.approval import cards
from sayso.web.page.markdown import blocks
from tests.channels.test_markup import entities, read_discord, read_slack, read_telegram, seeded


def on_page(markdown):
    return html.unescape(re.sub(r"<[^>]*>", "", "".join(blocks(markdown)))).strip()


def in_chats(markdown):
    readers = {telegram: read_telegram, slack: read_slack, discord: read_discord}
    return {"".join(map(read, chat.render(markdown))) for chat, read in readers.items()}


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "(a+b)*(c+d)*(e+f) and x**2 + y**2 and 2**3**4",
        "长*宽*高",
        "f(*args, **kwargs) returns a*b or (*p)*2",
        'SELECT COUNT(*), MAX(*) with "*" or "*"',
        "src/*.py, lib/*.js, *.*, **/*.md, a/**/b/**/c and **/build/**",
        "match a.*b.* here",
        "* * * * *",
        "* */2 * * * backup",
        "__init__.py, self._a, class_, snake_case_name and __name__",
        "handlers[0](event)",
        "~5 to ~10",
        "$5 to $10, or 7$",
        r"C:\Users\_me\.ssh\*.pub and C:\Program Files\(old)\#1",
        r"\\server\share\$x and .\.venv\Scripts",
        "C:\\temp\\",
        r"^\d+\.\d+\$ and example\.com",
        r"$x \in \{1,2\}$, $a *b* c$, $z^*$ and $ \alpha \, \{b\} $",
        r"\(a*b*c\), \[y = 5\,z\] and $$\|x\|_1 \\ _a_$$",
        r"\begin{matrix} a \\ \{b\} \end{matrix}",
        "$$\na\n- b\n=\nc \\\\\n$$",
        "So $$\na\n- b\n$$ holds",
        "\\[\n|x|\n+ y\n\\]",
        "\\begin{align*}\na &= 1 \\\\\n> b\n\\end{align*}",
    ],
)
def test_signs_that_are_no_markup_stay(text):
    assert in_chats(text) == {text} == {on_page(text)}


@pytest.mark.parametrize(
    ("markdown", "styled"),
    [
        ("*a* (*b*), _c_ and ***d***.", ["a", "b", "c", "d", "d"]),
        ("**$5** or **$10**, **6$**", ["$5", "$10", "6$"]),
        ("**A** ($$) and **B** ($$)", ["A", "B"]),
        ("**$HOME** and **$PATH**", ["$HOME", "$PATH"]),
        ("**2*3*4** and **$a_1$**", ["2*3*4", "$a_1$"]),
        ("**H**ello, **.env**, **/help** and **a**/**b**", ["H", ".env", "/help", "a", "b"]),
        ("**注意。**请看，*斜体*", ["注意。", "斜体"]),
        ("**C:\\temp\\**", ["C:\\temp\\"]),
        ("see[1](https://example.com)", ["1"]),
    ],
)
def test_markup_beside_such_signs_still_works(markdown, styled):
    (part,) = telegram.render(markdown)
    assert [text for _, text in entities(part)] == styled


def test_escapes_still_work():
    assert in_chats(r"\[1\] a\_b \*c\* \$5 C:\\d") == {r"[1] a_b *c* $5 C:\d"}


@pytest.mark.parametrize(
    ("markdown", "shown"),
    [
        ("1. a\n1. b\n   1. c\n   1. d\n1. e", "1. a\n2. b\n    1. c\n    2. d\n3. e"),
        ("1. a\n2. b\n2. c\n7. d", "1. a\n2. b\n2. c\n7. d"),
        ("+ fast\n- dear", "• + fast\n\n• - dear"),
        ("+ a\n+ b", "• a\n• b"),
    ],
)
def test_list_markers(markdown, shown):
    assert in_chats(markdown) == {shown}


def test_the_page_keeps_written_numbers_and_surplus_cells():
    assert re.findall("<li.*?>", blocks("1. a\n1. b")[0]) == ["<li>", "<li>"]
    assert re.findall("<li.*?>", blocks("3. a\n2. b")[0]) == ["<li>", '<li value="2">']
    assert "b | c" in on_page("| h |\n|---|\n| b | c |")


@seeded
@given(st.text(r"\$[]()*_=^:./{}ac1` ", min_size=1).map(lambda text: f"a{text}".split()))
def test_a_cards_escaped_text_is_never_taken_for_a_formula_or_a_path(words):
    text = " ".join(words)
    assert [part.plain for part in telegram.render(cards.escape(text))] == [text]
