"""The [web] table."""

import ipaddress
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sayso.config.fields import AnyCase, Count, Duration, Secret, Table, Text, Url

SEARCH_URLS = {
    "duckduckgo": "https://html.duckduckgo.com",
    "brave": "https://api.search.brave.com",
    "tavily": "https://api.tavily.com",
}


def _place(value: str) -> str:
    try:
        return str(ipaddress.ip_network(value, strict=False))
    except ValueError:
        if re.fullmatch(r"(\*\.)?([\w-]+\.)*[\w-]*[^\W\d][\w-]*", value):
            return value.lower()
    raise ValueError(
        f"{value!r} is not a host, an address or a network. Write it with no scheme or port, "
        'like "wiki.internal", "*.internal", "10.0.0.7" or "10.0.0.0/8"'
    )


Service = Literal["duckduckgo", "searxng", "brave", "tavily", "off"]


class Web(Table):
    allow_private: list[Annotated[Text, AfterValidator(_place)]] = Field(default_factory=list)
    tenants: list[Text] = Field(default_factory=lambda: ["default"])
    max_megabytes: Count = 10
    timeout: Duration = 30
    search: Annotated[Service, AnyCase] = "duckduckgo"
    search_url: Url | None = None
    search_key: Secret | None = None

    @model_validator(mode="after")
    def _keys_fit_the_service(self) -> Self:
        keyed = self.search in ("brave", "tavily")
        if keyed and not self.search_key:
            raise ValueError(f'search = "{self.search}" needs search_key')
        if self.search_key and not keyed and self.search != "off":
            raise ValueError('search_key goes only with search = "brave" or "tavily"')
        if self.search == "searxng" and not self.search_url:
            raise ValueError('search = "searxng" needs search_url, the address of your instance')
        return self

    @property
    def search_address(self) -> str:
        return self.search_url or SEARCH_URLS[self.search]
