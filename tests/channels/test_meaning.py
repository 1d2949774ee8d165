"""Rendering does not change what a text says, in any chat or on the console's page."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sayso.channels.markup import discord, slack, telegram
from sayso.runtime.approvals import cards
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
        "面积=长**2+宽**2",
        "长**2*宽**2，底**n+高**n",
        ">= 18 years",
        "if x\n>=5 or\n>$50",
        ">>> print(1)",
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
        ("共**2**个和**3台**，**合计**5，长**2，**完**", ["2", "3台", "合计", "完"]),
        ("第**1步：**做", ["1步："]),
        ("> a\n>b", ["a\nb"]),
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
        ("2024. a\n2024. b", "2024. a\n2024. b"),
        ("1. a\n- x\n1. b\n  - y\n1. c", "1. a\n\n• x\n\n2. b\n\n• y\n\n3. c"),
        ("1. a\n\nOr:\n\n1. b", "1. a\n\nOr:\n\n1. b"),
        ("1. a\n- x\n1. b\n2. c", "1. a\n\n• x\n\n1. b\n2. c"),
        ("- x\n  1. a\n- y\n  1. b", "• x\n    1. a\n• y\n    1. b"),
        ("+ fast\n- dear", "• + fast\n\n• - dear"),
        ("+ a\n+ b", "• a\n• b"),
    ],
)
def test_list_markers(markdown, shown):
    assert in_chats(markdown) == {shown}


def test_steps_are_counted_on_after_code():
    assert all(shown.endswith("2. b\n3. c") for shown in in_chats("1. a\n```\nx\n```\n1. b\n1. c"))


def test_the_page_keeps_written_numbers_and_surplus_cells():
    assert re.findall("<li.*?>", blocks("1. a\n1. b")[0]) == ["<li>", "<li>"]
    assert re.findall("<li.*?>", blocks("3. a\n2. b")[0]) == ["<li>", '<li value="2">']
    assert re.findall("<li.*?>", blocks("3. a\n3. b")[0]) == ["<li>", '<li value="3">']
    assert blocks("1. a\n- x\n1. b")[2].startswith('<ol start="2">')
    assert "b | c" in on_page("| h |\n|---|\n| b | c |")


def test_a_comparison_after_a_quote_keeps_its_sign():
    for text in ("> a\n>= 18", "> a\nb\n>= 18"):
        assert all(">= 18" in shown for shown in (*in_chats(text), on_page(text)))


@pytest.mark.parametrize("markdown", ["| a |\n|-|\n| ~~100~~ 80 |", "[~~100~~ 80](http://a.bc)"])
def test_struck_out_text_is_marked_where_it_cannot_be_styled(markdown):
    assert all("~~100~~ 80" in shown for shown in in_chats(markdown))


@seeded
@given(st.text(r"\$[]()*_=^:./{}ac1` ", min_size=1).map(lambda text: f"a{text}".split()))
def test_a_cards_escaped_text_is_never_taken_for_a_formula_or_a_path(words):
    text = " ".join(words)
    assert [part.plain for part in telegram.render(cards.escape(text))] == [text]
