"""Normalises URLs, and decides which network addresses `web_fetch` may connect to."""

import contextlib
import fnmatch
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

MAX_URL_CHARACTERS = 8000
_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Some Python versions treat the first two as global. The last is Azure's internal host service.
_INTERNAL = [ip_network(n) for n in ("192.0.0.0/24", "3fff::/20", "168.63.129.16/32")]


def canonical(text: str, base: URL | None = None) -> URL | None:
    """Return the URL in the normal form that is requested, or None if it cannot be fetched."""
    if len(text) > MAX_URL_CHARACTERS:
        return None
    try:
        url = base.join(URL(text.strip())) if base else URL(text.strip())
        if url.scheme not in ("http", "https") or not url.host or "@" in url.raw_authority:
            return None
        return URL(f"{url.with_host(url.host.rstrip('.')).origin()}{url.raw_path_qs}")
    except ValueError:
        return None


def url_patterns(pattern: str) -> list[str]:
    """Return a guard rule's pattern as written, and in the form of `canonical` URLs."""
    parts = re.fullmatch(r"([^/]+)://([^/]+)(.*)", pattern := pattern.strip(), re.DOTALL)
    if parts is None:
        if not fnmatch.fnmatchcase("http", pattern[:4].partition("*")[0] + "*"):
            raise ValueError("an address begins with http:// or https://")
        return [pattern]
    scheme, host, rest = parts[1].lower(), parts[2].lower(), parts[3]
    host = host.removesuffix({"http": ":80", "https": ":443"}.get(scheme, "")).rstrip(".")
    host = ".".join(part if part.isascii() else _ascii(part) for part in host.split("."))
    if not (rest or host.endswith("*")):
        rest = "/"
    if url := rest and canonical(f"http://host{rest}"):
        rest = url.raw_path_qs.replace("%5B", "[").replace("%5D", "]")
    return list(dict.fromkeys([pattern, f"{scheme}://{host}{rest}"]))


def _ascii(label: str) -> str:
    return URL.build(scheme="http", host=label).raw_host or label


def is_permitted(host: str, address: str, private: Iterable[str]) -> bool:
    """Whether `address`, which `host` resolved to, is public or is allowed by `private`."""
    ip = _unwrap_ipv4(ip_address(address))
    return _is_public(ip) or any(_covers(allowed, host, ip) for allowed in private)


def _unwrap_ipv4(ip: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """Return the IPv4 address that an IPv6 address stands for, if it stands for one."""
    if isinstance(ip, IPv4Address):
        return ip
    if ip in _NAT64:
        return IPv4Address(ip.packed[-4:])
    return ip.ipv4_mapped or ip.sixtofour or ip


def _is_public(ip: IPv4Address | IPv6Address) -> bool:
    unicast = ip in _GLOBAL_UNICAST if ip.version == 6 else not ip.is_multicast
    return unicast and ip.is_global and not any(ip in network for network in _INTERNAL)


def _covers(allowed: str, host: str, ip: IPv4Address | IPv6Address) -> bool:
    with contextlib.suppress(ValueError):
        return ip in ip_network(allowed)
    return fnmatch.fnmatchcase(host, allowed)
