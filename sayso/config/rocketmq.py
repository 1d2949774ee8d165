"""The [rocketmq] table, which puts the queue on RocketMQ."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from sayso.config.fields import OneOrMore, Secret, Table, Text

_ENDPOINT = re.compile(r"[A-Za-z0-9_.-]+:([0-9]{1,5})")
_IPV4_ENDPOINT = re.compile(r"[0-9]+(\.[0-9]+){3}:[0-9]+")


def _parse_endpoints(given: list[str]) -> list[str]:
    """Accept a list, or the text with semicolons that RocketMQ's clients take."""
    endpoints = re.findall(r"[^;,\s]+", ";".join(given))
    found = [_ENDPOINT.fullmatch(endpoint) for endpoint in endpoints]
    if not found or not all(match and 0 < int(match[1]) < 2**16 for match in found):
        raise ValueError(
            'write the proxy\'s host name or IPv4 address, and its port, like "mq:8081". '
            "For TLS, set tls = true"
        )
    if len(endpoints) > 1 and not all(map(_IPV4_ENDPOINT.fullmatch, endpoints)):
        raise ValueError("RocketMQ's client takes one host name, or several IPv4 addresses")
    return endpoints


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_%-]{1,127}", name):
        raise ValueError("RocketMQ allows up to 127 letters, digits, _, - and % in a name")
    return name


Name = Annotated[Text, AfterValidator(_check_name)]


class RocketMqSettings(Table):
    endpoints: Annotated[OneOrMore, AfterValidator(_parse_endpoints)]
    topic: Name = "sayso"
    group: Name = "sayso"
    namespace: Name | None = None
    access_key: Secret | None = None  # Not masked in output, since it may be a common word.
    secret_key: Secret | None = None
    tls: bool = False

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("give both access_key and secret_key, or neither")
        return self
