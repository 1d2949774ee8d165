"""Translates Sayso's own messages. As in gettext, the English text is the key.

There are two ways to write for a person:

- `tr` translates at once. Use it when the reader's language is known, as in a command's reply.
- An error, a reason or a warning stays English, because models, logs and the API read it too. Write
  it as a literal, or as a `Text` if it has values, and call `translate` where it is shown.
"""

import contextlib
import functools
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

LANGUAGES = {"en": "English", "zh": "中文"}
CATALOGUES = Path(__file__).parents[2] / "locales"
_PLACEHOLDER = re.compile(r"{(\w+)}")
_TWO_SENTENCES = "{first} {second}"

language: ContextVar[str] = ContextVar("language", default="en")


class Text(str):
    """An English message that keeps its template and values, so that it can be translated later.

    The template has a `{name}` for each value. A value that is a `Text` is translated with the
    message. Any other value, such as a person's words, is shown unchanged in every language.

    String operations return a plain string, which has lost the template. To build a longer
    message, use `sentences` or another `Text`.
    """

    template: str
    values: dict[str, str]

    def __new__(cls, template: str, /, **values: object) -> Self:
        strings = {name: str(value) for name, value in values.items()}
        text = super().__new__(cls, _fill(template, strings))
        text.template, text.values = template, strings
        return text

    def __str__(self) -> str:
        """Return the `Text` itself, so that `str(error)` keeps the template of its message."""
        return self

    def __getnewargs_ex__(self) -> tuple[tuple[str], dict[str, str]]:
        """Tell `copy` and `pickle` how to rebuild the message."""
        return (self.template,), self.values

    def to_json(self) -> list[Any]:
        values = {k: v.to_json() if isinstance(v, Text) else v for k, v in self.values.items()}
        return [self.template, values]

    @classmethod
    def from_json(cls, data: list[Any]) -> Self:
        template, stored = data
        values = {k: cls.from_json(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(template, **values)


def as_text(message: str | Exception) -> Text:
    """Mark one of Sayso's own messages, so that it is translated when used as a value."""
    text = str(message)
    return text if isinstance(text, Text) else Text(text)


def with_full_stop(message: str | Exception) -> Text:
    return Text("{message}.", message=as_text(message))


def sentences(*messages: str) -> Text:
    """Join one or more of Sayso's own messages with spaces. Each is translated separately."""
    if len(messages) < 2:
        return as_text(messages[0])
    half = len(messages) // 2  # Halving keeps a long list from being nested deeply.
    first, second = sentences(*messages[:half]), sentences(*messages[half:])
    return Text(_TWO_SENTENCES, first=first, second=second)


def translate(message: str) -> str:
    """Render one of Sayso's own messages in the current language.

    A plain string is translated only if it is exactly a key of the catalogue. Never pass a
    person's or a model's words, because they could happen to be a key.
    """
    if not isinstance(message, Text):
        return look_up(message)
    values = {k: translate(v) if isinstance(v, Text) else v for k, v in message.values.items()}
    if message.template == _TWO_SENTENCES and _ends_in_wide_character(values["first"]):
        return values["first"] + values["second"]  # Chinese has no space after a full stop.
    return _fill(look_up(message.template), values)


def tr(template: str, /, **values: object) -> str:
    """Translate a literal into the current language, and fill in a value for each `{name}`."""
    return look_up(template).format(**values)


def look_up(english: str) -> str:
    """Return the translation in the current language, or the English if there is none."""
    return catalogue(language.get()).get(english, english)


@contextlib.contextmanager
def use_language(code: str) -> Iterator[None]:
    token = language.set(code)
    try:
        yield
    finally:
        language.reset(token)


@functools.cache
def catalogue(code: str, part: str = "*") -> dict[str, str]:
    """Load a language's translations: those of one file, or by default those of all its files."""
    files = sorted((CATALOGUES / code).glob(f"{part}.toml"))
    return {k: v for file in files for k, v in tomllib.loads(file.read_text("utf-8")).items()}


def _fill(template: str, values: Mapping[str, str]) -> str:
    """Unlike `str.format`, leave other braces alone: a message without values may hold any."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


def _ends_in_wide_character(text: str) -> bool:
    return bool(text) and unicodedata.east_asian_width(text[-1]) in ("W", "F")
