"""What commands share: their options, the settings, and one line for what can go wrong."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

if TYPE_CHECKING:
    from sayso.config import Settings
    from sayso.runtime.ports.store import Tx

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The settings file. Default: ./sayso.toml, if it exists."),
]


@contextlib.contextmanager
def explained(config: Path | None) -> Iterator["Settings"]:
    """Gives the settings."""
    from sayso.config import load

    with foreseen(config):
        yield load(config)


@contextlib.contextmanager
def transaction(config: Path | None, *, write: bool) -> Iterator["Tx"]:
    """On the database itself, whether or not a gateway is running."""
    from sayso.cli.data import beside_the_gateway

    with explained(config) as settings, beside_the_gateway(settings, write=write) as tx:
        yield tx


def ask_gateway(
    config: Path | None, method: str, *parts: str, body: object = None, tenant: str = "default"
) -> Any:
    """Through the running gateway, which has runs to stop and cards to update."""
    import asyncio

    from sayso.cli.api_client import ApiClient

    async def ask(settings: "Settings") -> Any:
        path = "/".join(quote(part.strip(), safe="") for part in parts)
        remote = ApiClient(settings.server.url(), settings)
        async with remote.http:
            remote.http.headers["X-Tenant"] = quote(tenant, safe="@+")
            return await remote.call(method, f"/api/v1/{path}", body)

    with explained(config) as settings:
        return asyncio.run(ask(settings))


@contextlib.contextmanager
def foreseen(config: Path | None) -> Iterator[None]:
    """Bad settings end with status 2, other foreseen failures with 1."""
    from sayso.adapters.store.database import UnusableDatabase
    from sayso.config import SettingsError
    from sayso.config.loader import DEFAULT_FILE
    from sayso.datadir import CannotStart
    from sayso.runtime.core.errors import Refused, StoreUnavailable
    from sayso.wiring.guard import BadRule

    try:
        yield
    except SettingsError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BadRule as error:
        print(f"{config or DEFAULT_FILE}: {error}", file=sys.stderr)
        sys.exit(2)
    except (CannotStart, UnusableDatabase, StoreUnavailable, Refused) as error:
        sys.exit(str(error))
