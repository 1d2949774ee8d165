"""Answers as people type and paste them. Each function raises `ValueError` with what to do."""

import re
from collections.abc import Callable, Iterable

from pydantic import TypeAdapter

from sayso.config.fields import Secret, Url

Tidy = Callable[[str], str]
_QUOTES = "\"'`‘’“”"


def one_of(choices: Iterable[str]) -> Tidy:
    """By its name, its number, or enough of its first letters."""
    names = list(choices)

    def tidy(answer: str) -> str:
        word = answer.strip(_QUOTES + ".").lower()
        fitting = [n for at, n in enumerate(names, 1) if word == str(at) or n.startswith(word)]
        if len(fitting) != 1:
            raise ValueError(f"Choose from {', '.join(names)}.")
        return fitting[0]

    return tidy


def some_of(choices: Iterable[str]) -> Tidy:
    choose = one_of([*choices, "none"])

    def tidy(answer: str) -> str:
        words = [word for word in re.findall(r"[^\s,;+&]+", answer) if word.lower() != "and"]
        chosen = dict.fromkeys(map(choose, words))
        return ", ".join(name for name in chosen if name != "none") or "none"

    return tidy


def address(answer: str) -> str:
    url = answer.strip(_QUOTES).rstrip("/").removesuffix("/chat/completions")
    try:
        return TypeAdapter(Url).validate_python(url)
    except ValueError:
        raise ValueError("Write it like http://127.0.0.1:8000/v1") from None


def model_name(answer: str) -> str:
    if not (name := answer.strip(_QUOTES)) or not name.isprintable():
        raise ValueError("Give its name as the server knows it, such as qwen3:8b (--model).")
    return name


def window(answer: str) -> str:
    if answer.strip(_QUOTES).lower() == "auto":
        return "auto"
    found = re.fullmatch(r"(\d{1,9}) ?(k?)", re.sub(r"[,_. ](?=\d{3}\b)", "", answer.lower()))
    if not found or (tokens := int(found[1]) * (1000 if found[2] else 1)) < 1024:
        raise ValueError("Give a number from 1024 up, such as 32000, or auto.")
    return str(tokens)


def secret(variable: str, *, needed: bool) -> Tidy:
    """A whole line of a shell or of `.env` may be pasted too."""

    def tidy(answer: str) -> str:
        value = answer.removeprefix("export ").removeprefix(f"{variable}=").strip(_QUOTES)
        if needed and not value:
            raise ValueError("Set it in the environment or in .env.")
        if value.lower() in ("", "none"):
            return ""
        try:
            return TypeAdapter(Secret).validate_python(value).get_secret_value()
        except ValueError:
            raise ValueError("It holds a space or an unusual character. Copy it again.") from None

    return tidy
