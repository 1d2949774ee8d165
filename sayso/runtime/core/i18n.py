"""Sayso's own words, in the reader's language. The English text is the key to its translations.

What is written for a reader goes through `tr`. What is raised or stored stays English, because
models, logs and the API read it too, and is `retold` where a person sees it.
"""

import contextlib
import functools
import re
import tomllib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

LANGUAGES = {"en": "English", "zh": "中文"}
CATALOGUES = Path(__file__).parents[2] / "locales"
# A message may quote a person, and matching it is slow. None of ours has more than these.
MAX_RETOLD, MAX_GAPS = 1500, 12
_GAP = re.compile("[.;] ")

language: ContextVar[str] = ContextVar("language", default="en")


@contextlib.contextmanager
def use_language(chosen: str) -> Iterator[None]:
    token = language.set(chosen)
    try:
        yield
    finally:
        language.reset(token)


def look_up(text: str) -> str:
    return catalogue(language.get()).get(text, text)


def tr(text: str, /, **values: object) -> str:
    """`text` is a literal, with `{name}` for each value."""
    return look_up(text).format(**values)


def translate(text: str) -> str:
    """One or more of the messages in `messages.toml`, translated. Other text stays as it is."""
    if language.get() == "en" or len(text) > MAX_RETOLD or len(_GAP.findall(text)) > MAX_GAPS:
        return text
    told = _series(language.get(), text.removesuffix("."))
    return told + tr(".") * text.endswith(".") if told else text


@functools.lru_cache(256)
def _series(code: str, text: str) -> str | None:
    for gap in _GAP.finditer(text):
        head = _message(code, text[: gap.start()])
        if head and (tail := _series(code, text[gap.end() :])):
            return head + (tr(". ") if gap[0] == ". " else tr("; ")) + tail
    return _message(code, text)


@functools.lru_cache(256)
def _message(code: str, text: str) -> str | None:
    """A value whose name starts with `our` is a message too. Any other is left alone."""
    for pattern, translation in _patterns(code):
        if found := pattern.fullmatch(text):
            values = found.groupdict().items()
            return translation.format_map(
                {
                    name: translate(value) if name.startswith("our") else value
                    for name, value in values
                }
            )
    return None


@functools.cache
def _patterns(code: str) -> list[tuple[re.Pattern[str], str]]:
    """The wordiest first, as it is the least likely to fit by chance."""
    messages = catalogue(code, "messages")
    return [
        (re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>.+?)", re.escape(key)), re.S), messages[key])
        for key in sorted(messages, key=lambda key: -len(re.sub(r"{\w+}", "", key)))
    ]


@functools.cache
def catalogue(code: str, part: str = "*") -> dict[str, str]:
    files = sorted((CATALOGUES / code).glob(f"{part}.toml"))
    return {k: v for file in files for k, v in tomllib.loads(file.read_text("utf-8")).items()}
