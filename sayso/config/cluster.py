"""The settings for several nodes."""

from functools import partial
from typing import Annotated
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import AfterValidator, Field, SecretStr

from sayso.config.fields import Duration, Secret, Table

_EXAMPLES = {"postgresql": "postgresql://sayso@db/sayso", "redis": "redis://cache:6379/0"}


def _address(schemes: tuple[str, ...], value: SecretStr) -> SecretStr:
    """The message never repeats it, as it may hold a password."""
    scheme, _, rest = value.get_secret_value().partition("://")
    scheme = scheme.lower().partition("+")[0]  # Other programs name their driver there.
    advice = f'Write it like "{_EXAMPLES[schemes[0]]}"'
    if scheme not in schemes:
        raise ValueError(f"it does not begin with {schemes[0]}://. {advice}")
    try:
        parts = urlsplit(url := f"{scheme}://{rest}")
        sound = "," in parts.netloc or parts.port != 0  # A list of hosts is the driver's to read.
    except ValueError:
        sound = False
    if not sound or rest.count("@") > 1 or "@" in parts.path + parts.fragment:
        raise ValueError(f"it is not an address. {advice}, with @ : / ? # % in a password as %XX")
    return SecretStr(url)


DatabaseUrl = Annotated[Secret, AfterValidator(partial(_address, ("postgresql", "postgres")))]
RedisUrl = Annotated[Secret, AfterValidator(partial(_address, ("redis", "rediss", "unix")))]


def passwords(*urls: SecretStr | None) -> list[str]:
    found = []
    for parts in (urlsplit(url.get_secret_value()) for url in urls if url):
        found += [parts.password, unquote(parts.password)] if parts.password else []
        found += parse_qs(parts.query).get("password", [])
    return found


class Cluster(Table):
    lease: Annotated[Duration, Field(ge=1, le=600)] = 15
