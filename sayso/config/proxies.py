"""Proxies' addresses, which may hold a password."""

import os
import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, BeforeValidator, SecretStr

_ADDRESS = re.compile(r"(https?|socks5h?)://([^/?#\s]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?")


def _off(value: object) -> object:
    return "off" if value is False or str(value).strip().lower() == "off" else value


def _usable(value: SecretStr) -> SecretStr:
    if (text := value.get_secret_value()) != "off" and not _ADDRESS.fullmatch(text):
        raise ValueError(
            'write it like "http://user:password@host:3128" or "socks5://host:1080", with any '
            '/, ? or # in the password percent-encoded; or "off"'
        )
    return value


Proxy = Annotated[SecretStr, BeforeValidator(_off, str | bool), AfterValidator(_usable)]


def passwords(addresses: Iterable[str]) -> list[str]:
    """With the user's name too, which is masked even where the password alone is too short."""
    found = filter(None, (re.match(r"(?:\w+://)?([^:]*:(.+))@", text) for text in addresses))
    return [secret for match in found for secret in (match[1], match[2], unquote(match[2]))]


def in_environment() -> list[str]:
    return [value for name, value in os.environ.items() if name.lower().endswith("_proxy")]
