"""Helpers for all commands: common options, loading the settings, and reporting errors."""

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
def loaded_settings(config: Path | None) -> Iterator["Settings"]:
    """Yield the settings. An expected error in the block exits with its message."""
    from sayso.config import load

    with exit_on_error(config):
        yield load(config)


@contextlib.contextmanager
def transaction(config: Path | None, *, write: bool) -> Iterator["Tx"]:
    """Open a transaction directly on the database, whether or not a gateway is running."""
    from sayso.cli.data import shared_transaction

    with loaded_settings(config) as settings, shared_transaction(settings, write=write) as tx:
        yield tx


def call_gateway(
    config: Path | None, method: str, *parts: str, body: object = None, tenant: str = "default"
) -> Any:
    """Call the running gateway's API, for a change that must also stop runs or update cards.

    `parts` are the segments of the path after `/api/v1`.
    """
    import asyncio

    from sayso.cli.api_client import ApiClient

    async def ask(settings: "Settings") -> Any:
        path = "/".join(quote(part.strip(), safe="") for part in parts)
        client = ApiClient(settings.server.url(), settings)
        async with client.http:
            client.http.headers["X-Tenant"] = quote(tenant, safe="@+")
            return await client.call(method, f"/api/v1/{path}", body)

    with loaded_settings(config) as settings:
        return asyncio.run(ask(settings))


@contextlib.contextmanager
def exit_on_error(config: Path | None) -> Iterator[None]:
    """Print an expected error without a traceback, and exit: 2 for bad settings, otherwise 1."""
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
