"""Addresses that may hold a password: those of PostgreSQL, Redis and proxies."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Annotated
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr

from sayso.config.fields import Secret

_EXAMPLES = {"postgresql": "postgresql://sayso@db/sayso", "redis": "redis://cache:6379/0"}
_PROXY = re.compile(r"(https?|socks5h?)://([^/?#\s]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?")


def _address(schemes: tuple[str, ...], value: SecretStr) -> SecretStr:
    """The message never repeats it, as it may hold a password."""
    scheme, _, rest = value.get_secret_value().partition("://")
    if (scheme := scheme.lower()) not in schemes and schemes[0] == "postgresql":
        scheme = scheme.partition("+")[0]  # Other programs name their driver there.
    advice = f'Write it like "{_EXAMPLES[schemes[0]]}"'
    if scheme not in schemes:
        raise ValueError(
            f"it does not begin with {' or '.join(f'{s}://' for s in schemes)}. {advice}"
        )
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        sound = "," in parts.netloc or parts.port != 0  # A list of hosts is the driver's to read.
    except ValueError:
        sound = False
    if not sound or rest.count("@") > 1 or "@" in parts.path + parts.fragment:
        raise ValueError(f"it is not an address. {advice}, with @ : / ? # % in a password as %XX")
    return SecretStr(url)


DatabaseUrl = Annotated[Secret, AfterValidator(partial(_address, ("postgresql", "postgres")))]
_REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "unix")
RedisUrl = Annotated[Secret, AfterValidator(partial(_address, _REDIS_SCHEMES))]


def server_passwords(*urls: SecretStr | None) -> list[str]:
    found = []
    for parts in (urlsplit(url.get_secret_value()) for url in urls if url):
        found += [parts.password, unquote(parts.password)] if parts.password else []
        options = parse_qs(parts.query)
        found += [value for name in options if name.endswith("password") for value in options[name]]
    return found


def _off(value: object) -> object:
    return "off" if value is False or str(value).strip().lower() == "off" else value


def _usable(value: SecretStr) -> SecretStr:
    if (text := value.get_secret_value()) != "off" and not _PROXY.fullmatch(text):
        raise ValueError(
            'write it like "http://user:password@host:3128" or "socks5://host:1080", with any '
            '/, ? or # in the password percent-encoded; or "off"'
        )
    return value


Proxy = Annotated[SecretStr, BeforeValidator(_off, str | bool), AfterValidator(_usable)]


def proxy_passwords(addresses: Iterable[str]) -> list[str]:
    """With the user's name too, which is masked even where the password alone is too short."""
    found = filter(None, (re.match(r"(?:\w+://)?([^:]*:(.+))@", text) for text in addresses))
    return [secret for match in found for secret in (match[1], match[2], unquote(match[2]))]
