"""The [credentials.NAME] tables."""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator
from yarl import URL

from sayso.config.fields import HeaderValue, OneOrMore, Table, Text
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.secrets import MIN_LENGTH
from sayso.runtime.core.values import DEFAULT_TENANT

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_MIN_PART_LENGTH = 12  # A shorter part may be an ordinary word, as in "realm=production".
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "te")


def _check_url(value: str) -> str:
    example = 'Write it like "https://tickets.example.com/api/"'
    try:
        url = URL(value)
        Host.parse(url.raw_authority.rpartition("@")[2])
    except ValueError:
        raise ValueError(f"it is not an address. {example}") from None
    if url.scheme not in ("http", "https") or re.search(r"[\s*]", value):
        raise ValueError(f"it must be one http or https address, without wildcards. {example}")
    if "@" in url.raw_authority or url.query_string or url.fragment:
        raise ValueError("it cannot hold a user, a password or a query. Put the secret in value")
    return str(url)


def _check_header(value: str) -> str:
    if not re.fullmatch(r"[\w-]+", value, re.ASCII) or value.lower() in _FRAMING_HEADERS:
        raise ValueError('give only the name of a header for a credential, such as "X-Api-Key"')
    return value


def _check_methods(values: list[str]) -> list[str]:
    if unknown := [value for value in values if value.upper() not in METHODS]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(METHODS)}")
    return [value.upper() for value in values]


class CredentialSettings(Table):
    url: Annotated[Text, AfterValidator(_check_url)]
    header: Annotated[Text, AfterValidator(_check_header)] = "Authorization"
    value: HeaderValue
    username: Text | None = None
    description: Annotated[str, Field(max_length=300)] = ""
    methods: Annotated[OneOrMore, AfterValidator(_check_methods)] | None = None
    agents: OneOrMore | None = None
    tenants: OneOrMore = Field(default_factory=lambda: [DEFAULT_TENANT])

    @model_validator(mode="after")
    def _check_value(self) -> Self:
        if len(self._token) < MIN_LENGTH:
            raise ValueError(
                f"value has a token of under {MIN_LENGTH} characters, which could not be masked. "
                "If it comes from a variable, check that the variable is set"
            )
        if self.username and ":" in self.username:
            raise ValueError("username cannot hold a colon. Put the password in value")
        return self

    @property
    def header_value(self) -> str:
        value = self.value.get_secret_value()
        if self.username is None:
            return value
        return f"Basic {base64.b64encode(f'{self.username}:{value}'.encode()).decode()}"

    @property
    def secrets(self) -> list[str]:
        """The token without its scheme, and the parts of it that a server may echo by themselves.

        Those are the password of Basic authentication, and `KEY` in `token="KEY"` or `id:KEY`.
        """
        parts = re.findall(r'[=:]"?([^\s=:",;]+)', self._token)
        found = [self._token, *(part for part in parts if len(part) >= _MIN_PART_LENGTH)]
        scheme, _, encoded = self.header_value.partition(" ")
        if scheme.lower() == "basic":
            found.append(encoded)
            try:
                user, _, password = base64.b64decode(encoded).decode().partition(":")
            except ValueError:
                return found
            found.append(password if len(password) >= MIN_LENGTH else user)
        return [secret for secret in dict.fromkeys(found) if len(secret) >= MIN_LENGTH]

    @property
    def _token(self) -> str:
        value = self.value.get_secret_value()
        return value if self.username else re.sub(r"^[A-Za-z][A-Za-z0-9-]{0,19} +", "", value)


def check_credential_names(names: Iterable[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            raise ValueError(f"credentials.{name}: choose a name of up to 40 letters and digits")
