"""The options of `sayso init`, `sayso doctor` and `sayso schema`."""

from typing import Annotated

import typer

from sayso.cli.command import AsJson, Config, exit_on_error
from sayso.cli.output import say_json


def init(
    provider: Annotated[
        str | None,
        typer.Option(
            help="Such as openai, anthropic or embedded. `server` is any OpenAI-compatible server."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name.")] = None,
    base_url: Annotated[str | None, typer.Option(help="The model server's address.")] = None,
    channels: Annotated[
        str | None, typer.Option(help="Such as telegram,slack,discord, or none.")
    ] = None,
    workspace: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="A project to work on, in private copies."),
    ] = None,
    setup: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="The command that prepares each copy, or none."),
    ] = None,
    coding_agent: Annotated[
        str | None, typer.Option(help="An installed coding agent to add: claude, codex or none.")
    ] = None,
    api_base: Annotated[
        list[str] | None,
        typer.Option(metavar="PLATFORM=URL", help="Where a platform's API is, if not as usual."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask nothing: use options, variables and defaults.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace what is there.")] = False,
    check: Annotated[bool, typer.Option(help="Try each key and token.")] = True,
    config: Config = None,
) -> None:
    """Set up a model, chat platforms and a project. Tests each key, then writes the settings."""
    from sayso.cli.setup import init_command, interview
    from sayso.config import registry

    if provider is not None and provider.lower() not in (choices := interview.model_sources()):
        raise typer.BadParameter(f"choose from {', '.join(choices)}", param_hint="--provider")
    given = {"provider": provider, "name": model, "base_url": base_url, "channels": channels}
    if setup is not None and workspace is None:
        raise typer.BadParameter("it needs --workspace", param_hint="--setup")
    given |= {"workspace": workspace, "setup": setup, "coding_agent": coding_agent}
    for entry in api_base or ():
        platform, _, url = entry.partition("=")
        if not url or platform.lower() not in registry.built_in_channels():
            raise typer.BadParameter("write it like telegram=URL", param_hint="--api-base")
        given[f"{platform.lower()}.api_base"] = url
    with exit_on_error(config):
        init_command.run(config, given, asking=not yes, force=force, checking=check)


def doctor(
    strict: Annotated[bool, typer.Option("--strict", help="Count warnings as problems.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Find what is wrong with the set-up, and say how to fix it. Safe beside a running gateway.

    Exits with 0 if there is no problem, 1 if there is, and 2 if the settings cannot be read.
    """
    from sayso.cli.setup import doctor_command

    raise typer.Exit(doctor_command.run(config, strict=strict, as_json=as_json))


def schema() -> None:
    """Print the settings' JSON Schema, for editors."""
    from sayso.config.json_schema import json_schema

    say_json(json_schema())
