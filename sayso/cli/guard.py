"""The options of `sayso guard explain`. `guard_report` does the work, and is imported on use."""

from typing import Annotated

import typer

from sayso.cli.command import Config, loaded_settings
from sayso.cli.output import say

app = typer.Typer(help="Try the guard's rules.", no_args_is_help=True)


@app.command()
def explain(
    tool: str,
    arguments: Annotated[
        list[str] | None, typer.Argument(help='Each as NAME=VALUE, such as command="git push".')
    ] = None,
    person: Annotated[str, typer.Option(help="Who asks, as CHANNEL:ID.")] = "web:admin",
    agent: Annotated[str, typer.Option(help="The agent's name or id.")] = "1",
    tenant: str = "default",
    config: Config = None,
) -> None:
    """Show which rule decides a call, and why. Nothing is run."""
    from sayso.cli import guard_report

    given: dict[str, str] = {}
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not (name and equals):
            raise typer.BadParameter(f"{argument!r} should be NAME=VALUE.")
        given[name] = value
    with loaded_settings(config) as settings:
        for line in guard_report.explain(settings, tool, given, person, agent, tenant):
            say(line)
