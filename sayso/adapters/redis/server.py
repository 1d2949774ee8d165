"""Connects to the Redis server that a URL names, directly or through Sentinels."""

import ssl
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import ConnectionPool, Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.exceptions import AuthenticationError, RedisError, ResponseError

SENTINEL_PORT = 26379
_TIMEOUTS: dict[str, Any] = {"socket_timeout": 4, "socket_connect_timeout": 2}
_SENTINEL_FORM = "redis+sentinel://HOST:PORT,HOST:PORT/MASTER_NAME/0"


class Unusable(Exception):
    """The Redis URL cannot work, so retrying will not help."""


class RedisServer:
    """A client for one Redis URL. Raises `Unusable` if the URL is malformed."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        scheme, _, via_sentinel = parts.scheme.partition("+")
        login, at, hosts = parts.netloc.rpartition("@")
        self.label = f"Redis at {hosts or parts.path}"
        self._sentinel: Sentinel | None = None
        self._master, path = "", parts.path
        if via_sentinel:
            self._master, _, path = unquote(path).strip("/").partition("/")
            self.label = f"Redis {self._master} behind the Sentinels at {hosts}"
            path = f"/{path}"
        try:
            if scheme != "unix" and (number := path.strip("/")) and not number.isdigit():
                raise ValueError(f"{number!r} is not the number of a database")
            if via_sentinel and not self._master:
                raise ValueError(f"it names no master. Write {_SENTINEL_FORM}")
            if "," in hosts and not via_sentinel:
                raise ValueError(f"only Sentinels can be listed. Write {_SENTINEL_FORM}")
            first = hosts.partition(",")[0]
            options = _options(scheme, f"{login}{at}{first}{path}?{parts.query}")
            self.database = options.get("db", 0)
            self.client = (
                self._sentinel_client(hosts, options) if via_sentinel else _direct_client(options)
            )
            pool: Any = self.client.connection_pool
            pool.make_connection()  # This opens no connection, but validates the option names.
        except (ValueError, RedisError, OSError) as error:
            raise Unusable(f"redis_url cannot be used: {str(error).rstrip('.')}.") from error
        except TypeError as error:
            name = str(error).split()[-1]
            tls = " without TLS. Begin it with rediss://" if name.startswith("'ssl_") else ""
            raise Unusable(f"redis_url takes no option {name}{tls or '.'}") from error

    def _sentinel_client(self, hosts: str, options: dict[str, Any]) -> Redis:
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        if not all(address.hostname for address in addresses):
            raise ValueError(f"a Sentinel's host is missing. Write {_SENTINEL_FORM}")
        options = {name: value for name, value in options.items() if name not in ("host", "port")}
        options["ssl"] = options.pop("connection_class", None) is not None
        sentinel_options = {
            name: value for name, value in options.items() if name.startswith(("ssl", "sock"))
        }
        sentinel_options |= {
            key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")
        }
        self._sentinel = Sentinel(
            [(str(address.hostname), address.port or SENTINEL_PORT) for address in addresses],
            sentinel_kwargs=sentinel_options,
        )
        master: Redis = self._sentinel.master_for(self._master, **options)
        return master

    async def check_usable(self) -> None:
        """Raise `Unusable` for a permanent fault, or a Redis error for a temporary one."""
        try:
            await self._check_sentinels()
            found = await self.client.execute_command("HELLO")  # type: ignore[no-untyped-call]
        except (RedisError, OSError) as error:
            if _is_permanent(error):
                raise self.unusable(error) from error
            raise
        hello = (
            found if isinstance(found, dict) else dict(zip(found[::2], found[1::2], strict=True))
        )
        if hello.get(b"mode") == b"sentinel":
            raise self.unusable(f"it is a Sentinel. Write redis_url as {_SENTINEL_FORM}")
        if hello.get(b"mode") == b"cluster":
            raise self.unusable("it is in cluster mode. Use a single server, or Sentinel")
        if hello.get(b"role") == b"replica" and not self._sentinel:
            raise self.unusable("it is a replica. Give the address of its master")

    async def _check_sentinels(self) -> None:
        """Raise `Unusable` if some Sentinel answers and none of them knows the master."""
        refusal: object = None
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            try:
                names: Any = await sentinel.sentinel_masters()
            except AuthenticationError:
                refusal = "a Sentinel refused the password. It is given as ?sentinel_password="
            except ResponseError:
                refusal = "one of these servers is not a Sentinel"
            except (RedisError, OSError) as error:
                refusal = error if _is_permanent(error) else refusal
            else:
                if self._master in names:
                    return
                refusal = f"they watch no master of that name, but: {', '.join(names) or 'none'}"
        if refusal:
            raise self.unusable(refusal)

    def unusable(self, reason: object) -> Unusable:
        return Unusable(f"{self.label} cannot be used: {str(reason).rstrip('.')}.")

    async def close(self) -> None:
        await self.client.aclose()
        if self._sentinel:
            await self._sentinel.aclose()


def _options(scheme: str, rest: str) -> dict[str, Any]:
    """Parse connection options. `?ssl=true`, which other clients use, counts as `rediss`."""
    options: dict[str, Any] = dict(parse_url(f"{scheme}://{rest}"))
    if options.pop("ssl", "false").lower() not in ("false", "0", "no") and scheme == "redis":
        return _options("rediss", rest)
    for name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if name in options:
            # Fail here, because the `ssl` module's error would not name the file.
            Path(options[name]).read_bytes()
    return _TIMEOUTS | options


def _direct_client(options: dict[str, Any]) -> Redis:
    return Redis.from_pool(ConnectionPool(**options))


def _is_permanent(error: BaseException) -> bool:
    """Whether a password, command or certificate was refused, rather than the server being down."""
    untrusted = isinstance(error.__context__, ssl.SSLCertVerificationError)
    return untrusted or isinstance(error, AuthenticationError | ResponseError)
