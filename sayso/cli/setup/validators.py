"""Validators for the answers to `sayso init`, which accept what people really type and paste.

Each returns the cleaned answer, or raises `ValueError` with a message that says what to do.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import TypeAdapter

from sayso.config.fields import Secret, Url

Validator = Callable[[str], str]
_QUOTES = "\"'`‘’“”"


def one_of(choices: Iterable[str]) -> Validator:
    """Accept one choice, given by its name, its number or an unambiguous prefix."""
    names = list(choices)

    def validate(answer: str) -> str:
        word = answer.strip(_QUOTES + ".").lower()
        matches = [n for at, n in enumerate(names, 1) if word == str(at) or n.startswith(word)]
        if len(matches) != 1:
            raise ValueError(f"Choose from {', '.join(names)}.")
        return matches[0]

    return validate


def some_of(choices: Iterable[str]) -> Validator:
    choose = one_of([*choices, "none"])

    def validate(answer: str) -> str:
        words = [word for word in re.findall(r"[^\s,;+&]+", answer) if word.lower() != "and"]
        chosen = dict.fromkeys(map(choose, words))
        return ", ".join(name for name in chosen if name != "none") or "none"

    return validate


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


def project_folder(answer: str) -> str:
    """Accept a folder, as typed or as dropped on the terminal. Return its whole path, or "none"."""
    typed = answer.strip(_QUOTES)
    if typed.lower() in ("", "none", "no", "n"):
        return "none"
    for spelling in (typed, re.sub(r"\\(.)", r"\1", typed)):
        if spelling.isprintable() and os.path.isdir(path := os.path.expanduser(spelling)):  # noqa: PTH111, PTH112
            folder = Path(path).resolve()
            if Path.home().resolve().is_relative_to(folder):
                raise ValueError("That holds all of your files. Name the folder of one project.")
            return _without_variables(str(folder))
    raise ValueError(f'There is no folder {typed!r}. Name one that exists, or "none".')


def setup_command(answer: str) -> str:
    if answer.strip(_QUOTES).lower() in ("", "none", "no", "n"):
        return "none"
    if not answer.isprintable():
        raise ValueError("Write the command on one line.")
    return _without_variables(answer)


def _without_variables(answer: str) -> str:
    if "${" in answer:
        raise ValueError("The settings would read ${…} as one of their own variables. Avoid it.")
    return answer


def secret(variable: str, *, needed: bool) -> Validator:
    """Accept a secret, or a whole `NAME=value` line pasted from a shell or from `.env`."""

    def validate(answer: str) -> str:
        value = answer.removeprefix("export ").removeprefix(f"{variable}=").strip(_QUOTES)
        if needed and not value:
            raise ValueError("Set it in the environment or in .env.")
        if value.lower() in ("", "none"):
            return ""
        try:
            return TypeAdapter(Secret).validate_python(value).get_secret_value()
        except ValueError:
            raise ValueError("It holds a space or an unusual character. Copy it again.") from None

    return validate
