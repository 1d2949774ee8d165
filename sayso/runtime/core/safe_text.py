"""Keeps text from misleading an approver.

Invisible and look-alike characters are spelled out, and a message that is not an approval card is
prevented from looking like one.
"""

import functools
import re
import unicodedata

from sayso.runtime.core.i18n import LANGUAGES, tr, use_language

CARD_MARK = "🛂"
PRIVATE_MARK = "🔐"  # Opens a direct message that is never quoted to a model.
# Every spelling of the card's mark that Markdown or a platform would render.
_MARKS = re.compile(r"🛂|&#0{0,8}128706;|&#x0{0,8}1f6c2;|passport(\\?)_control", re.IGNORECASE)
# The dot that follows a card's heading, and its East Asian look-alikes.
_DOTS = "·\u2027\u30fb\uff65"
HEADINGS = (
    "Approval needed",
    "Approve this plan?",
    "Did this run?",
    "Go on with this run?",
    "Connect your account",
    "Budget reached",
    "Request",
)
_HIDDEN = ("Cc", "Cf", "Cs", "Co", "Cn", "Zl", "Zp", "Zs")
# Letters and marks that draw nothing. Also our own bracket and mark, which could be imitated.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    f"\U000e0100-\U000e01ef⟨{CARD_MARK}]"
)
_LOOKALIKES = re.compile("[\u0370-\u052f]")  # Greek and Cyrillic letters, many of which look Latin.
_PADDING = re.compile(r"[ \t]{80,}|(?:\n[ \t]{0,79}){6,}(?=\n)")


def reveal_hidden(text: str) -> str:
    """Spell out characters that could hide, reorder, push away or imitate other text."""
    if not (text.isascii() and text.isprintable()):
        text = re.sub(r"[^\n\t -~]", _spell_out_hidden, text)
        if _LOOKALIKES.search(text):
            text = re.sub(r"[^\W\d_]+", _spell_out_lookalikes, text)
    return _PADDING.sub(_describe_padding, text)


def is_private(text: str) -> bool:
    """Whether the bot's own message is a private one. Slack returns the mark by its name."""
    return text.lstrip().startswith((PRIVATE_MARK, ":closed_lock_with_key:"))


def disarm_fake_cards(text: str) -> str:
    """Remove the card mark from an ordinary message, and label any card heading as fake."""
    lowered = text.lower()
    if CARD_MARK in text or "&#" in text or "passport" in lowered:
        text = _MARKS.sub(_without_mark, text)
    if any(dot in text for dot in _DOTS):
        for heading, warning in _headings():
            text = heading.sub(rf"{warning} \1", text)
    return text


@functools.cache
def _headings() -> list[tuple[re.Pattern[str], str]]:
    """Return a pattern for the card headings in each language, with that language's warning."""
    found = []
    for code in LANGUAGES:
        with use_language(code):
            titles = "|".join(re.escape(re.sub(r"\W+$", "", tr(title))) for title in HEADINGS)
            heading = re.compile(rf"({titles})(?=[\W_]{{0,12}}[{_DOTS}])", re.IGNORECASE)
            found.append((heading, tr("(Not a real card)")))
    return found


def _without_mark(found: re.Match[str]) -> str:
    if found[1] is None:
        return "⟨U+1F6C2⟩"
    around = found.string[max(found.start() - 1, 0) : found.end() + 1]
    return "passport control" if around[0] == around[-1] == ":" else found[0]


def _spell_out_hidden(found: re.Match[str]) -> str:
    character, before = found[0], found.string[max(found.start() - 1, 0)]
    # This only selects an emoji's colour form.
    if character == "\ufe0f" and unicodedata.category(before) == "So":
        return character
    hidden = unicodedata.category(character) in _HIDDEN or _BLANK.match(character)
    return f"⟨U+{ord(character):04X}⟩" if hidden else character


def _spell_out_lookalikes(word: re.Match[str]) -> str:
    """Spell out the Greek and Cyrillic letters in a word that also has Latin letters."""
    if word[0].isascii() or not re.search("[A-Za-z]", word[0]):
        return word[0]
    return _LOOKALIKES.sub(lambda letter: f"⟨{letter[0]} U+{ord(letter[0]):04X}⟩", word[0])


def _describe_padding(padding: re.Match[str]) -> str:
    if lines := padding[0].count("\n"):
        return "\n" + tr("⟨{count} blank lines⟩", count=lines)
    return tr("⟨{count} spaces⟩", count=len(padding[0]))
