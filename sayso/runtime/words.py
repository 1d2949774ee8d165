"""Sayso's own words, in the reader's language. The English text is the key to its translations."""

import contextlib
import functools
import tomllib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

LANGUAGES = {"en": "English", "zh": "中文"}
CATALOGUES = Path(__file__).parents[1] / "locales"

language: ContextVar[str] = ContextVar("language", default="en")


@contextlib.contextmanager
def speaking(chosen: str) -> Iterator[None]:
    token = language.set(chosen)
    try:
        yield
    finally:
        language.reset(token)


def translated(text: str) -> str:
    return catalogue(language.get()).get(text, text)


def tr(text: str, /, **values: object) -> str:
    """`text` is a literal, with `{name}` for each value."""
    return translated(text).format(**values)


@functools.cache
def catalogue(code: str, part: str = "*") -> dict[str, str]:
    files = sorted((CATALOGUES / code).glob(f"{part}.toml"))
    return {k: v for file in files for k, v in tomllib.loads(file.read_text("utf-8")).items()}
