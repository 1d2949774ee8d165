"""What a reader sees on each platform, for a model's Markdown."""

import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sayso.channels.markup import Part, discord, parse, slack, telegram

JOINER = "\N{WORD JOINER}"
INVISIBLE = "\N{ZERO WIDTH SPACE}"
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def entities(part: Part) -> list[tuple[dict[str, Any], str]]:
    """Each Telegram entity with its text. Decoding fails if one cuts a surrogate pair."""
    raw = part.plain.encode("utf-16-le")
    return [
        (entity, raw[entity["offset"] * 2 :][: entity["length"] * 2].decode("utf-16-le"))
        for entity in (part.rich["entities"] if part.rich else [])
    ]


def sections(part: Part) -> list[dict[str, Any]]:
    (block,) = part.rich
    return list(block["elements"])


def read_telegram(part: Part) -> str:
    assert units(part.plain) <= 4096
    assert len(entities(part)) <= 100
    assert part.rich is None or (part.rich["text"] == part.plain and entities(part))
    for entity, text in entities(part):
        assert units(text) == entity["length"] > 0
    return part.plain.replace(JOINER, "")


def read_slack(part: Part) -> str:
    assert len(html.escape(part.plain, quote=False).encode()) <= 4000
    lines = []
    for section in sections(part):
        assert section["elements"]
        assert all(e["type"] in ("text", "link") and e["text"] for e in section["elements"])
        lines.append("".join(element["text"] for element in section["elements"]))
    return "\n".join(lines)


def read_discord(part: Part) -> str:
    """Undoes escapes and fences only: other markers stay."""
    assert part.plain == part.rich
    assert units(part.rich) <= 2000
    pattern = r"(?s)\\(.)|```[^\n`]*\n(.*?)\n```"
    return re.sub(pattern, lambda m: m[1] or m[2], part.rich).replace(INVISIBLE, "")


def telegram_code(part: Part) -> Iterator[tuple[str, str]]:
    return ((e.get("language", ""), text) for e, text in entities(part) if e["type"] == "pre")


def slack_code(part: Part) -> Iterator[tuple[str, str]]:
    for section in sections(part):
        if section["type"] == "rich_text_preformatted":
            yield section.get("language", ""), section["elements"][0]["text"]


def discord_code(part: Part) -> Iterator[tuple[str, str]]:
    for language, code in re.findall(r"(?s)```([^\n]*)\n(.*?)```", part.rich):
        yield language, code.removesuffix("\n").replace(INVISIBLE, "")


@dataclass(frozen=True)
class Platform:
    render: Callable[[str], list[Part]]
    read: Callable[[Part], str]  # Also checks that the platform would accept the part.
    code_in: Callable[[Part], Iterator[tuple[str, str]]]

    def shown(self, markdown: str) -> list[str]:
        messages = [self.read(part) for part in self.render(markdown)]
        assert all(message.strip() for message in messages)
        return messages

    def code(self, markdown: str) -> list[tuple[str, str]]:
        return [block for part in self.render(markdown) for block in self.code_in(part)]


everywhere = pytest.mark.parametrize(
    "platform",
    [
        pytest.param(Platform(telegram.render, read_telegram, telegram_code), id="telegram"),
        pytest.param(Platform(slack.render, read_slack, slack_code), id="slack"),
        pytest.param(Platform(discord.render, read_discord, discord_code), id="discord"),
    ],
)


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    return f"{fence}{language}\n{code}\n{fence}"


@everywhere
@pytest.mark.parametrize("blank", ["", " \n\t", INVISIBLE])
def test_blank_text_makes_no_message(platform: Platform, blank: str) -> None:
    assert platform.render(blank) == []


@everywhere
@pytest.mark.parametrize(
    "text",
    [
        "<pat@example.com> re: R&D",
        "snake_case_name",
        "<!channel> and @everyone",
        "<b>raw</b> <std::vector>",
        "one\ntwo\n\nthree",
        "https://example.com/pkg/__init__.py",
        "[1]: https://example.com/source",
        "42.",
        "#",
    ],
)
def test_text_is_shown_as_typed(platform: Platform, text: str) -> None:
    assert platform.shown(text) == [text]


@everywhere
@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("- a\n  - b\n- c\n\n3. d\n4. e", "• a\n    • b\n• c\n\n3. d\n4. e"),
        ("[notes](/tmp/notes.md)", "notes (/tmp/notes.md)"),
        ("[run](javascript:go)", "run (javascript:go)"),
        ("[Pat](tg://user?id=1)", "Pat (tg://user?id=1)"),
        ("[pat@example.com](mailto:pat@example.com)", "pat@example.com"),
        ('![chart](c.png "Sales")', "chart (c.png) (Sales)"),
        ("a\0b\ud800c\ud83d\ude80", "a\ufffdb\ufffdc🚀"),
    ],
)
def test_what_a_platform_lacks_becomes_text(
    platform: Platform, markdown: str, expected: str
) -> None:
    assert platform.shown(markdown) == [expected]


@everywhere
@pytest.mark.parametrize("character", ["🚀", "漢", "&", "👩‍👩‍👧", "👍🏽", "🇳🇿", "e\u0301", "1️⃣"])
def test_unbroken_text_arrives_in_whole_characters(platform: Platform, character: str) -> None:
    messages = platform.shown("x" + character * 2500)
    assert "".join(messages) == "x" + character * 2500
    assert {message.replace(character, "") for message in messages} <= {"x", ""}


@everywhere
@pytest.mark.parametrize("separator", ["\n\n", "\n", " "])
def test_cuts_fall_at_the_largest_break(platform: Platform, separator: str) -> None:
    piece = {"\n\n": "a line\n" * 30 + "end", "\n": "word " * 30 + "end", " ": "word"}[separator]
    messages = platform.shown(separator.join([piece] * (10_000 // len(piece))))
    assert len(messages) > 1
    assert {found for text in messages for found in text.strip().split(separator)} == {piece}


@everywhere
def test_long_code_is_code_in_every_part(platform: Platform) -> None:
    code = "\n".join(f"if n < {n}:\n\tpass  # *really*" for n in range(600))
    blocks = platform.code(fenced(code, "python"))
    assert len(blocks) == len(platform.shown(fenced(code, "python"))) > 1
    assert {language for language, _ in blocks} == {"python"}
    assert "\n".join(text for _, text in blocks) == code


@everywhere
def test_a_table_is_aligned_and_keeps_surplus_cells(platform: Platform) -> None:
    table = "| name | n |\n|---|--:|\n| 漢字 | 7 |\n| **x** | 1 | 2 |"
    assert platform.code(table) == [("", "name |     n\n-----+------\n漢字 |     7\nx    | 1 | 2")]


@everywhere
@pytest.mark.parametrize("path", ["a" * 9000, "a" * 2000, "&" * 1500, "()" * 700])
def test_a_long_address_is_kept(platform: Platform, path: str) -> None:
    markdown = f"[label](https://example.com/{path})"
    urls = [str(part.rich) for part in platform.render(markdown)]
    assert path in "".join(platform.shown(markdown)) or any(path in url for url in urls)


@everywhere
@pytest.mark.parametrize(
    "markdown",
    [
        "> " * 200 + "deep",
        "- " * 200 + "deep",
        "".join("  " * depth + "- item\n" for depth in range(40)) + "  " * 40 + "- deep",
        "*a **b " * 200 + "deep" + " b** a*" * 200,
        "![" * 200 + "deep" + "](x)" * 200,
    ],
    ids=["quotes", "markers", "lists", "emphasis", "images"],
)
def test_deep_nesting_loses_nothing(platform: Platform, markdown: str) -> None:
    assert re.search(r"(?s)deep.*after", "".join(platform.shown(markdown + "\n\nafter")))


@everywhere
@pytest.mark.parametrize("budget", ["_MAX_CHARACTERS", "_BLOCK_STEPS", "_INLINE_STEPS"])
@pytest.mark.parametrize("line", ["- **{}**\n", "> **{}**\n", "| **{}** |\n", "**{}**\n\n"])
def test_text_beyond_the_parsing_budget_is_verbatim(
    platform: Platform, budget: str, line: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(parse, budget, 50)
    numbers = [str(n) for n in range(100)]
    shown = "\n".join(platform.shown("|a|\n|-|\n" + "".join(map(line.format, numbers))))
    assert re.findall(r"\d+", shown) == numbers
    assert "**99**" in shown


def test_telegram_entities_count_utf16_units() -> None:
    (part,) = telegram.render("🚀 **a *b*** `c` ![d](https://example.com/é)\n\n> e\n>\n> ~~f~~")
    assert [(entity["type"], text) for entity, text in entities(part)] == [
        ("bold", "a b"),
        ("italic", "b"),
        ("code", "c"),
        ("text_link", "d"),
        ("blockquote", "e\n\nf"),
        ("strikethrough", "f"),
    ]
    assert part.rich["entities"][3]["url"] == "https://example.com/%C3%A9"


def test_telegram_splits_rather_than_drop_entities() -> None:
    parts = telegram.render("**a** b " * 250)
    assert max(len(entities(part)) for part in parts) <= 100
    assert sum(len(entities(part)) for part in parts) == 250


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("@pat, a/@pat", f"@{JOINER}pat, a/@{JOINER}pat"),
        ("@**pat**", f"@{JOINER}pat"),
        ("`@pat`", "@pat"),
        ("pat@example.com https://example.com/@pat", "pat@example.com https://example.com/@pat"),
    ],
)
def test_telegram_disarms_only_mentions(markdown: str, expected: str) -> None:
    assert [part.plain for part in telegram.render(markdown)] == [expected]


def test_slack_blocks() -> None:
    (part,) = slack.render("# Hi\n\n> [a](https://a.example) or https://b.example.")
    title, quote = sections(part)
    assert title["elements"] == [{"type": "text", "text": "Hi", "style": {"bold": True}}]
    assert quote["type"] == "rich_text_quote"
    assert quote["elements"] == [
        {"type": "link", "text": "a", "url": "https://a.example"},
        {"type": "text", "text": " or "},
        {"type": "link", "text": "https://b.example", "url": "https://b.example"},
        {"type": "text", "text": "."},
    ]
    assert part.plain == "Hi\n\na (https://a.example) or https://b.example."


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("__a__ _b_ ~~c~~ `d`", "**a** *b* ~~c~~ `d`"),
        ("**a**_b_", f"**a**{INVISIBLE}*b*"),
        ("> a\n> b\n\nc", "> a\n> b\n\nc"),
        (r"\*a\* ||b|| \_c\_ :tada:", r"\*a\* \|\|b\|\| \_c\_ \:tada:"),
        ("\\# a\n\\- b\n-# c\n\\> d\n7\\. e", "\\# a\n\\- b\n\\-# c\n\\> d\n7\\. e"),
        ("a_b_c https://example.com/a_b_~c.", "a_b_c https://example.com/a_b_~c."),
        ("https://example.com*", r"<https://example.com>\*"),
        ("a_b\n```\nc_ d\n```", "a\\_b\n\n```\nc_ d\n```"),
        ("[a](https://example.com/(b))", "[a](https://example.com/%28b%29)"),
        ("``a`b``", "`` a`b ``"),
        ("@everyone <@1>", f"@{INVISIBLE}everyone \\<@{INVISIBLE}1>"),
        ("@[here]()", f"@{INVISIBLE}here"),
    ],
)
def test_discord_content(markdown: str, expected: str) -> None:
    assert [part.rich for part in discord.render(markdown)] == [expected]


FRAGMENTS = [
    *"*_`~[]()<>|\\&@#!- \t\n\r\0\ud800🚀漢",
    *("**", "~~", "```", "\n\n", "\n> ", "\n- ", "\n1. ", "\n    ", "\n|-|-|\n", "\n```\n"),
    *("![", "](https://example.com/a)", "](nowhere)", "https://example.com/", "&amp;", "&#10;"),
    *("🚀" * 700, "word " * 300, "*a* " * 60),
]
fragments = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


@everywhere
@seeded
@given(st.lists(fragments, max_size=25))
def test_every_part_is_valid_and_no_word_is_lost(platform: Platform, pieces: list[str]) -> None:
    # Each marker is one character, so no cut divides it, and not ASCII, so it names no language.
    markers = [chr(0x3400 + index) for index in range(len(pieces))]
    markdown = "".join(piece + marker for piece, marker in zip(pieces, markers, strict=True))
    shown = "".join(platform.shown(markdown))
    assert re.findall("[\u3400-\u34ff]", shown) == markers


@everywhere
@seeded
@given(st.lists(st.sampled_from([f for f in FRAGMENTS if f not in "\r\0\ud800"]), max_size=20))
def test_code_is_exact_and_cannot_break_out(platform: Platform, pieces: list[str]) -> None:
    code = "$" + "".join(pieces)
    remaining = code
    for language, text in platform.code(f"Run?\n\n{fenced(code, 'sh')}\n\nAsked by Pat"):
        assert language == "sh"
        if not remaining.startswith(text):  # The end of a message stands for one line break.
            remaining = remaining.removeprefix("\n")
        assert remaining.startswith(text)
        remaining = remaining.removeprefix(text)
    assert not remaining.strip()


@everywhere
@seeded
@given(st.text(st.characters(exclude_categories=())))
def test_any_string_renders_within_the_limits(platform: Platform, text: str) -> None:
    assert "start" in platform.shown(f"start {text}")[0]
