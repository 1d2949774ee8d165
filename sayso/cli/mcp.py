"""The options of `sayso mcp`. `mcp_servers` does the work, and is imported on use."""

from typing import Annotated

import typer

from sayso.cli.command import AsJson, Config, loaded_settings

app = typer.Typer(help="See the MCP servers, and sign in to them.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="A server's name in the settings.")]


@app.command("list")
def list_(
    name: Annotated[str | None, typer.Argument(help="Only this server, in detail.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Connect to each server once, and show its tools or its error."""
    from sayso.cli import data, mcp_servers

    with loaded_settings(config) as settings:
        if not mcp_servers.show(data.with_stored_entries(settings), name, as_json=as_json):
            raise typer.Exit(1)


@app.command()
def login(
    name: Name,
    paste: Annotated[
        bool, typer.Option("--paste", help="The browser is on another machine.")
    ] = False,
    config: Config = None,
) -> None:
    """Sign in to a server by OAuth. A running gateway notices within a minute."""
    from sayso.cli import data, mcp_servers

    with loaded_settings(config) as settings:
        mcp_servers.login(data.with_stored_entries(settings), name, paste=paste)


@app.command()
def logout(name: Name, config: Config = None) -> None:
    """Delete a server's tokens, and ask it to revoke them."""
    from sayso.cli import data, mcp_servers

    with loaded_settings(config) as settings:
        mcp_servers.logout(data.with_stored_entries(settings), name)
