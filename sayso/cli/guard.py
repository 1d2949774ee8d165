"""The options of `sayso guard`. The modules that do the work are imported on use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sayso.cli.command import Config, loaded_settings
from sayso.cli.output import say

if TYPE_CHECKING:
    from sayso.config import Settings
    from sayso.wiring.guard_trial import Trial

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
    chat: Annotated[str | None, typer.Option(help="Where they ask, as CHANNEL:ID.")] = None,
    config: Config = None,
) -> None:
    """Show which rule decides a call, and why. Nothing is run."""
    from sayso.cli.running_gateway import warn_of_other_settings
    from sayso.wiring import guard_report

    given: dict[str, str] = {}
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not (name and equals):
            raise typer.BadParameter(f"{argument!r} should be NAME=VALUE.")
        given[name] = value
    with loaded_settings(config) as settings:
        trial = _trial(settings)
        call = trial.typed_call(tool, dict(given), person, agent, tenant, chat)
        for line in guard_report.explain(trial.settings, trial.rules, call):
            say(line)
        warn_of_other_settings(settings)


@app.command("test")
def check_cases(
    file: Annotated[Path, typer.Argument(help="A TOML file with one table for each call.")],
    config: Config = None,
) -> None:
    """Check calls against the verdicts that a file expects. Exits with 1 on a mismatch."""
    from sayso.cli import guard_cases

    with loaded_settings(config) as settings:
        cases = guard_cases.read(file)
        mismatches = list(guard_cases.mismatches(_trial(settings), cases))
    for line in mismatches:
        say(line)
    say(f"{len(cases) - len(mismatches)} of {len(cases)} calls are judged as expected.")
    raise typer.Exit(1 if mismatches else 0)


@app.command()
def replay(
    since: Annotated[str, typer.Option(help="How far to look back, such as 12h.")] = "7d",
    config: Config = None,
) -> None:
    """Show the past calls that the settings file would now judge differently."""
    from sayso.cli import guard_replay
    from sayso.cli.data import shared_transaction
    from sayso.config.fields import duration
    from sayso.runtime.core import clock

    try:
        start = max(0, clock.now() - duration(since))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--since") from None
    with loaded_settings(config) as settings:
        trial = _trial(settings)
        with shared_transaction(settings, write=False) as tx:
            result = guard_replay.replay(tx, trial, start)
    for line in result.lines():
        say(line)


def _trial(file: "Settings") -> "Trial":
    """Prepare to judge calls by the file's rules and by those that were set in the console."""
    from sayso.cli import data
    from sayso.wiring.guard_trial import Trial

    return Trial(data.with_stored_entries(file), data.stored_agents(file))
