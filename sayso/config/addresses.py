"""Settings that hold an address with a password: PostgreSQL, Redis and proxies."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Annotated
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr

from sayso.config.fields import Secret

_EXAMPLES = {"postgresql": "postgresql://sayso@db/sayso", "redis": "redis://cache:6379/0"}
_PROXY = re.compile(r"(https?|socks5h?)://([^/?#\s]*@)?([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?/?")


def _check_url(schemes: tuple[str, ...], value: SecretStr) -> SecretStr:
    """Check a server's URL. The error never quotes the URL, which may hold a password."""
    scheme, _, rest = value.get_secret_value().partition("://")
    if (scheme := scheme.lower()) not in schemes and schemes[0] == "postgresql":
        scheme = scheme.partition("+")[0]  # Other programs write their driver's name after the +.
    advice = f'Write it like "{_EXAMPLES[schemes[0]]}"'
    if scheme not in schemes:
        raise ValueError(
            f"it does not begin with {' or '.join(f'{s}://' for s in schemes)}. {advice}"
        )
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        valid = "," in parts.netloc or parts.port != 0  # The driver parses a list of hosts.
    except ValueError:
        valid = False
    if not valid or rest.count("@") > 1 or "@" in parts.path + parts.fragment:
        raise ValueError(f"it is not an address. {advice}, with @ : / ? # % in a password as %XX")
    return SecretStr(url)


DatabaseUrl = Annotated[Secret, AfterValidator(partial(_check_url, ("postgresql", "postgres")))]
_REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "unix")
RedisUrl = Annotated[Secret, AfterValidator(partial(_check_url, _REDIS_SCHEMES))]


def server_passwords(*urls: SecretStr | None) -> list[str]:
    found = []
    for parts in (urlsplit(url.get_secret_value()) for url in urls if url):
        found += [parts.password, unquote(parts.password)] if parts.password else []
        options = parse_qs(parts.query)
        found += [value for name in options if name.endswith("password") for value in options[name]]
    return found


def _parse_off(value: object) -> object:
    return "off" if value is False or str(value).strip().lower() == "off" else value


def _check_proxy(value: SecretStr) -> SecretStr:
    if (text := value.get_secret_value()) != "off" and not _PROXY.fullmatch(text):
        raise ValueError(
            'write it like "http://user:password@host:3128" or "socks5://host:1080", with any '
            '/, ? or # in the password percent-encoded; or "off"'
        )
    return value


Proxy = Annotated[SecretStr, BeforeValidator(_parse_off, str | bool), AfterValidator(_check_proxy)]


def proxy_passwords(addresses: Iterable[str]) -> list[str]:
    """The passwords in proxy addresses.

    `user:password` is listed too, so that it is masked even if the password alone is too short.
    """
    found = filter(None, (re.match(r"(?:\w+://)?([^:]*:(.+))@", text) for text in addresses))
    return [secret for match in found for secret in (match[1], match[2], unquote(match[2]))]
