"""Tells from a message's wording that it needs no answer from the bot.

These tests apply only to messages that do not mention the bot. When in doubt they return False,
because a needless answer does less harm than an ignored request.
"""

import re

EDGE_CHARACTERS = 300  # Only the start and the end of a long message are examined.
THANKS_CHARACTERS = 60
_NAME = "\x00"  # Stands for one mention, or for several in a row.
_NAMES = re.compile(rf"{_NAME}(?:(?:[\s,，、/]|&amp;|&|and\b|or\b){{0,5}}{_NAME})+")
_GREETING = r"(?:hey|hi|hello|cc|fyi|ping|thanks|thank you|ok|okay|so|also|and|谢谢|你好)[\s,，:!]*"
_CALLS = (
    re.compile(rf"\A[\s/]*(?:{_GREETING})?{_NAME}(?!['’]s)", re.IGNORECASE),  # "Hey @ann, look"
    re.compile(rf"[.!?。！？\n] *{_NAME}(?!['’]s)[^.!。！\n]*[?？]"),  # "Odd. @ann is it yours?"
    re.compile(rf"(?:[,，?？]|\bthink)\s*{_NAME}\s*[?？]?\s*\Z"),  # "Is it yours, @ann?"
)
_THANKS = re.compile(
    r"\b(?:thanks|thank you|thankyou|thx|tnx|ty|tysm|cheers|much appreciated|appreciate it)\b"
    r"|谢谢|多谢|感谢|谢了|谢啦|辛苦了|🙏|:pray:"
)
# Words that can go with thanks and ask for nothing. "Yes" and "no" answer a question.
_FILLERS = re.compile(
    r"\b(?:a lot|so much|very much|for (?:that|this|(?:the|your) help)|got it|that (?:helps|worked)"
    r"|again|many|all|bot|ok|okay|great|cool|nice|perfect|awesome|good|oh|ah)\b"
    r"|好的|收到|明白了?|非常|[你您啦了啊哈]|:[\w+-]+:"
)


def speaks_to_others(text: str, mention: re.Pattern[str]) -> bool:
    """Whether the text calls on a person whom it mentions, rather than talking about them."""
    if len(text) > 2 * EDGE_CHARACTERS:
        text = f"{text[:EDGE_CHARACTERS]} … {text[-EDGE_CHARACTERS:]}"
    marked, count = mention.subn(_NAME, text.replace(_NAME, ""))
    if not count:
        return False
    marked = _NAMES.sub(_NAME, marked)
    return any(pattern.search(marked) for pattern in _CALLS)


def is_mere_thanks(text: str) -> bool:
    """Whether the text says thanks, in English or Chinese, and nothing else."""
    if len(text) > THANKS_CHARACTERS:
        return False
    rest, count = _THANKS.subn(" ", text.lower())
    return bool(count) and not re.search(r"[\w?？]", _FILLERS.sub(" ", rest))
