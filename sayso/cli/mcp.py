"""`sayso mcp`."""

import typer

app = typer.Typer(help="See the MCP servers, and sign in to them.", no_args_is_help=True)
