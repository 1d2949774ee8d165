"""`Host` is a host name as the settings and a command's `hosts` give it."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Self

from yarl import URL

WEB_PORTS = (80, 443)
_FORM = re.compile(r"(\*\.)?(\[[\da-fA-F:.]+\]|[^\s:/@?#*\[\]\\%]+)(?::([0-9]{1,5}))?")
_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?![0-9]+$)[a-z0-9_-]{1,63}")
_HOW = 'Write it like "pypi.org", "*.example.org" or "example.org:8443"'


@dataclass(frozen=True, slots=True)
class Host:
    name: str  # An IP address, or a name in lower-case ASCII.
    port: int | None = None  # None stands for the ports 80 and 443.
    is_wildcard: bool = False  # Whether it stands for every name under `name`, and not for `name`.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError` with the reason."""
        shown = repr(text[:100])
        if "/" in text:
            raise ValueError(f"{shown} has a scheme or a path. {_HOW}")
        if not (parts := _FORM.fullmatch(text.strip())):
            raise ValueError(f"{shown} is not a host. {_HOW}")
        port = int(parts[3]) if parts[3] else None
        if port is not None and not 0 < port < 2**16:
            raise ValueError(f"{shown} has a port outside 1 to 65535")
        try:
            name = name_in(URL(f"http://{parts[2]}"))
        except ValueError:
            name = ""
        if not (_NAME.fullmatch(name) or (is_address(name) and not parts[1])):
            raise ValueError(f"{shown} is not a host. {_HOW}")
        return cls(name, port, bool(parts[1]))

    @classmethod
    def of(cls, url: URL) -> Self:
        """Return the host that a request for this URL would need."""
        return cls(name_in(url), None if url.port in WEB_PORTS else url.port)

    def covers(self, url: URL) -> bool:
        name = name_in(url)
        has_name = name.endswith(f".{self.name}") if self.is_wildcard else name == self.name
        return has_name and url.port in ((self.port,) if self.port else WEB_PORTS)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return ("*." if self.is_wildcard else "") + name + (f":{self.port}" if self.port else "")


def name_in(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, name_in(one), one.port) == (other.scheme, name_in(other), other.port)


def is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
