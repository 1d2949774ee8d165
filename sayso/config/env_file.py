"""Parse `.env` files, and expand the variables that their values refer to.

This is the only module that uses `dotenv.parser`, which python-dotenv does not document. The
documented functions skip a malformed line, and do not tell how a value was quoted.
"""

import io
import re
from collections.abc import Collection, Mapping

from dotenv.parser import parse_stream

# `${NAME}` or `${NAME:-default}` anywhere, or `$NAME` as the whole value. A password may hold a
# dollar sign, so no other use of one is a reference.
_REFERENCE = re.compile(r"\$\{(?P<braced>[^{}]*)\}|\A\$(?P<bare>[A-Z_][A-Z0-9_]*)\Z")
_SINGLE_QUOTED = re.compile(r"[^=]*=[ \t]*'")


def values_in(text: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a `.env` file sets. Raises `ValueError` for a malformed line.

    A reference is looked up in the environment first, and then in the earlier lines.
    """
    values: dict[str, str] = {}
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and line.value is None):
            raise ValueError(f"line {line.original.line} should read NAME=value")
        if line.key is None or line.value is None:
            continue
        if _SINGLE_QUOTED.match(line.original.string):
            values[line.key] = line.value
        else:
            values[line.key] = _expand(line.key, line.value, values, environment)
    return values


def without_variables(text: str, names: Collection[str]) -> str:
    """A `.env` file's text without the lines that set these variables. Comments are kept."""
    lines = parse_stream(io.StringIO(text))
    return "".join(line.original.string for line in lines if (line.key or "").upper() not in names)


def _expand(
    key: str, value: str, earlier: Mapping[str, str], environment: Mapping[str, str]
) -> str:
    def substitute(found: re.Match[str]) -> str:
        name, has_default, default = (found["braced"] or found["bare"] or "").partition(":-")
        if known := environment.get(name, "").strip() or earlier.get(name):
            return known
        if has_default or name in earlier or name in environment:
            return default
        raise ValueError(
            f"{key} refers to {found[0]}, which is not set. Set it on an earlier line or in the "
            "environment. To keep the text as it is, put the value in single quotes"
        )

    return _REFERENCE.sub(substitute, value)
